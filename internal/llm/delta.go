package llm

import (
	"cmp"
	"strings"
)

// A delta is a string that goes on in later events of its channel. With no string, it ends all the channels
// whose names start with its own.
type delta struct {
	channel string
	value
	isJSON bool // a piece of a tool call's arguments
}

// deltasOf lists the deltas in an event. Thinking is not among them: it is signed.
func deltasOf(event value) (deltas []delta) {
	add := func(channel string, v value, isJSON bool) {
		if len(v.raw()) > len(`""`) && v.isString() {
			deltas = append(deltas, delta{channel, v, isJSON})
		}
	}
	end := func(channel string) { deltas = append(deltas, delta{channel: channel}) }
	place := func(v value) string { return cmp.Or(v.get("index", "output_index").raw(), "0") + "/" }

	switch kind, piece := event.get("type", "event_type").text(), event.get("delta"); {
	case kind == "content_block_delta" || kind == "step.delta":
		add(place(event), piece.get("text"), false)
		add(place(event), piece.get("partial_json", "arguments"), true)
	case kind == "content_block_stop" || kind == "step.stop" || strings.HasSuffix(kind, ".done"):
		end(place(event))
	case strings.HasSuffix(kind, ".delta") && !strings.Contains(kind, "reasoning") && !strings.HasSuffix(kind, "audio.delta"):
		add(place(event)+kind+event.get("content_index").raw(), piece, strings.Contains(kind, "arguments"))
	}
	for _, choice := range event.get("choices").children() {
		at, piece := place(choice), choice.get("delta")
		add(at+"content", choice.get("text"), false)
		add(at+"content", piece.get("content"), false)
		add(at+"refusal", piece.get("refusal"), false)
		add(at+"function", piece.get("function_call").get("arguments"), true)
		for _, call := range piece.get("tool_calls").children() {
			add(at+place(call), call.get("function").get("arguments"), true)
			add(at+place(call), call.get("custom").get("input"), false)
		}
		if choice.get("finish_reason").text() != "" {
			end(at)
		}
	}
	for _, candidate := range cmp.Or(event.get("response"), event).get("candidates").children() {
		for _, part := range candidate.get("content").get("parts").children() {
			if args := part.get("functionCall").get("partialArgs"); args.raw() != "" {
				for _, arg := range args.children() {
					channel := place(candidate) + arg.get("jsonPath").raw()
					if add(channel, arg.get("stringValue"), false); arg.get("willContinue").raw() != "true" {
						end(channel)
					}
				}
			} else if !part.get("text").isString() {
				end(place(candidate))
			} else if !isThinking(part) {
				add(place(candidate), part.get("text"), false)
			}
		}
		if candidate.get("finishReason").text() != "" {
			end(place(candidate))
		}
	}
	return deltas
}
