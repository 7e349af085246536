package llm

// askForUsage makes an OpenAI chat stream end with its token counts, and reports whether it would not have.
func askForUsage(body []byte, root value) ([]byte, bool) {
	options := root.get("stream_options")
	if root.get("stream").raw() != "true" || options.get("include_usage").raw() == "true" {
		return body, false
	}
	wanted := `{`
	for key, option := range options.children() {
		if key.isString() && key.text() != "include_usage" {
			wanted += key.raw() + ":" + option.raw() + ","
		}
	}
	wanted += `"include_usage":true}`
	if options.raw() == "" {
		root.get("stream").set(`true,"stream_options":` + wanted)
	} else {
		for i := options.i; i < int(root.doc.spans[options.i].next); i++ {
			if _, edited := root.doc.edits[i]; edited {
				return body, false // what DLP took out must stay out
			}
		}
		options.set(wanted)
	}
	return root.render(), true
}

// usage is what a reply says it cost. Input includes cached tokens, and output includes thinking.
type usage struct {
	model         string
	input, output int64
	final         bool // not just the first counts of a stream
}

// usageOf reads a whole reply, or one event of a stream, whose counts are totals so far.
func usageOf(event value) usage {
	if inner := event.get("message", "response", "interaction"); inner.isObject() && !event.get("usage").isObject() {
		u := usageOf(inner)
		u.final = u.final && event.get("type").text() != "message_start"
		return u
	}
	counts := event.get("usage", "usageMetadata")
	u := usage{model: event.get("model", "modelVersion").text()}
	u.add(counts)
	for _, pass := range counts.get("iterations").children() {
		if kind := pass.get("type").text(); kind == "compaction" || kind == "advisor_message" { // Anthropic leaves these out of the totals
			u.add(pass)
		}
	}
	u.final = u.input+u.output > 0 && event.get("event_type").text() != "step.stop"
	for _, candidate := range event.get("candidates").children() { // Gemini has counts in every event
		u.final = u.final && candidate.get("finishReason").text() != ""
	}
	return u
}

func (u *usage) add(counts value) {
	for key, n := range counts.children() {
		switch key.text() {
		case "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "prompt_tokens",
			"promptTokenCount", "toolUsePromptTokenCount", "total_input_tokens", "total_tool_use_tokens":
			u.input += n.count()
		case "output_tokens", "completion_tokens", "candidatesTokenCount", "responseTokenCount", "thoughtsTokenCount",
			"total_output_tokens", "total_thought_tokens":
			u.output += n.count()
		}
	}
}
