package policy

import (
	"bytes"
	"errors"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

const noBreakFix = "there is a no-break space here, as in text from a web page: replace it with a plain one"

// parseYAML returns the one document in data, or nil if it is empty.
func parseYAML(name string, data []byte) (*yaml.Node, Problems) {
	if len(data) > maxFileSize {
		return nil, Problems{problemf(Origin{File: name}, "split it, and join the parts with extends", "the file is larger than 1 MiB")}
	}
	docs, err := documents(data)
	switch {
	case err != nil:
		return nil, syntaxProblems(name, data, err)
	case len(docs) == 0:
		return nil, nil
	case len(docs) > 1:
		at := Origin{name, docs[1].Line, docs[1].Column}
		return nil, Problems{problemf(at, `remove the "---" above this line`, "a second YAML document starts here")}
	}
	if bytes.Contains(data, []byte("! ")) {
		markBangs(docs[0], data)
	}
	return docs[0], nil
}

// markBangs restores the tag of "! x", which the library reads as a plain x.
func markBangs(root *yaml.Node, data []byte) {
	var lines [][]rune
	for line := range bytes.Lines(bytes.TrimPrefix(data, []byte("\ufeff"))) {
		lines = append(lines, bytes.Runes(line))
	}
	for todo := []*yaml.Node{root}; len(todo) > 0; todo = append(todo[1:], todo[0].Content...) {
		if n := todo[0]; n.Kind == yaml.ScalarNode && n.Style&yaml.TaggedStyle == 0 &&
			n.Line <= len(lines) && n.Column <= len(lines[n.Line-1]) && lines[n.Line-1][n.Column-1] == '!' {
			n.Tag, n.Style = "!", yaml.TaggedStyle
		}
	}
}

// documents returns the documents that are not empty.
func documents(data []byte) ([]*yaml.Node, error) {
	var docs []*yaml.Node
	for dec := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var doc yaml.Node
		if err := dec.Decode(&doc); errors.Is(err, io.EOF) {
			return docs, nil
		} else if err != nil {
			return nil, err
		}
		if root := doc.Content[0]; root.Tag != "!!null" || root.Value != "" {
			docs = append(docs, root)
		}
	}
}

// syntaxProblems explains an error of the YAML parser, which gives no column, often the line of the
// enclosing block or none, and for the commonest mistakes a cause that helps nobody.
func syntaxProblems(name string, data []byte, err error) Problems {
	cause := func(err error) string {
		return regexp.MustCompile(`^yaml: (line \d+: )?`).ReplaceAllString(err.Error(), "")
	}
	why := cause(err)
	lines := strings.SplitAfter(strings.TrimPrefix(string(data), "\ufeff"), "\n")
	at := func(line, offset int) Origin {
		return Origin{name, line + 1, utf8.RuneCountInString(lines[line][:offset]) + 1}
	}
	if strings.Contains(why, "alphabetic or numeric") || strings.Contains(why, "unknown anchor") {
		var stars Problems
		star := regexp.MustCompile(`"[^"]*"|'[^']*'|(?:^|\s)#.*|(?:^\s*|[-:]\s+|[\[{,]\s*)(\*[^\s,\]}]*)`)
		for i, line := range lines {
			for _, m := range star.FindAllStringSubmatchIndex(line, -1) {
				if m[2] >= 0 && len(stars) < maxProblems && !bytes.Contains(data, []byte("&"+line[m[2]+1:m[3]]+" ")) {
					word := line[m[2]:m[3]]
					stars = append(stars, problemf(at(i, m[2]), "put it in quotes: "+strconv.Quote(word), "YAML reads an unquoted %s as an alias", word))
				}
			}
		}
		if stars != nil {
			return stars
		}
	}
	// The mistake is on the line with which the same error first appears.
	low, high := 0, len(lines)-1
	for low < high {
		mid := (low + high) / 2
		if _, e := documents([]byte(strings.Join(lines[:mid+1], ""))); e != nil && cause(e) == why {
			high = mid
		} else {
			low = mid + 1
		}
	}
	line := lines[low]
	offset := len(line) - len(strings.TrimLeft(line, " "))
	fix := "check the indentation, the brackets and the quotes; quote a value that holds any of : # * ! & { [ ,"
	switch {
	case strings.HasPrefix(line[offset:], "\t"):
		why, fix = "a tab is used for indentation", "indent with spaces"
	case strings.HasPrefix(line[offset:], "```"):
		why, fix = "this is a Markdown fence", "remove the lines of backticks"
	case bytes.Contains(data, []byte("\u00a0")):
		low = slices.IndexFunc(lines, func(line string) bool { return strings.Contains(line, "\u00a0") })
		offset = strings.Index(lines[low], "\u00a0")
		fix = noBreakFix
	case strings.Contains(why, "UTF-8") || strings.Contains(why, "control characters"):
		fix = "save the file as plain UTF-8 text"
	case strings.Contains(why, "escape"):
		fix = "put a value that holds backslashes in single quotes"
	}
	return Problems{problemf(at(low, offset), fix, "not valid YAML: %s", why)}
}
