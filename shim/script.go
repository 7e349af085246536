package shim

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/expand"
	"mvdan.cc/sh/v3/syntax"
)

// A script is what can be told of shell text without running it.
type script struct {
	commands   [][]string // every program that it could start, in any branch
	problem    error
	incomplete bool // more text could finish it
	ends       bool // the shell exits or is replaced, so what follows is not shell text

	functions map[string]bool
	values    map[string]string // variables that it sets to plain text
}

const (
	maxEvalDepth = 8
	maxScript    = 16 << 20 // a reader stops there, so what is that long may have been cut
)

func readScript(source string) script {
	s := script{functions: map[string]bool{}, values: map[string]string{}}
	s.read(source, 0)
	s.incomplete = !s.ends && (syntax.IsIncomplete(s.problem) || strings.HasSuffix(source, "\\\n"))
	if len(source) >= maxScript && !s.ends {
		s.problem = errors.New("it is larger than 16 MiB")
	}
	return s
}

func (s *script) read(source string, depth int) {
	// Not a range loop: the parser yields once more after it is told to stop, at which such a loop panics.
	reading := true
	syntax.NewParser().StmtsSeq(strings.NewReader(source))(func(stmt *syntax.Stmt, err error) bool {
		switch {
		case !reading:
		case err == nil:
			syntax.Walk(stmt, func(node syntax.Node) bool { s.note(node, depth); return true })
			s.ends = s.ends || depth == 0 && s.endedBy(stmt)
		case depth == 0: // what eval is given may hold values that are not known here, so it need not parse
			s.problem = err
		}
		reading = reading && err == nil && !s.ends
		return reading
	})
}

func (s *script) note(node syntax.Node, depth int) {
	switch node := node.(type) {
	case *syntax.FuncDecl:
		if node.Name != nil {
			s.functions[node.Name.Value] = true
		}
	case *syntax.Assign:
		if node.Name != nil && node.Value != nil {
			s.values[node.Name.Value] = strings.Join(s.fields(node.Value), " ")
		}
	case *syntax.CallExpr:
		s.call(s.fields(node.Args...), depth)
	}
}

func (s *script) endedBy(stmt *syntax.Stmt) bool {
	call, ok := stmt.Cmd.(*syntax.CallExpr)
	if !ok || stmt.Background || len(call.Args) == 0 {
		return false
	}
	name := call.Args[0].Lit()
	return !s.functions[name] && (name == "exit" || name == "exec" && len(call.Args) > 1)
}

// call notes a simple command, and the one that it starts if it is a wrapper.
func (s *script) call(argv []string, depth int) {
	for len(argv) > 0 {
		name := argv[0]
		switch {
		case name == "eval" && depth < maxEvalDepth:
			s.read(strings.Join(argv[1:], " "), depth+1)
		case name == "trap" && len(argv) > 2 && depth < maxEvalDepth:
			s.read(argv[1], depth+1)
		case name == "command" && len(argv) > 1 && strings.EqualFold(argv[1], "-v"):
			return
		case isBuiltin(name), s.functions[name] && shellExec(argv).Resolved == "":
		case !slices.ContainsFunc(s.commands, func(seen []string) bool { return slices.Equal(seen, argv) }):
			s.commands = append(s.commands, argv)
		}
		argv = wrapped(argv)
	}
}

// wrapped returns the command that a program such as env or xargs runs, or nothing.
func wrapped(argv []string) []string {
	var valued string // the short options that take a value
	operands := 0
	switch filepath.Base(argv[0]) {
	case "command", "builtin", "nohup", "setsid":
	case "exec":
		valued = "a"
	case "env":
		valued = "uC"
	case "nice":
		valued = "n"
	case "time":
		valued = "fo"
	case "stdbuf":
		valued = "ioe"
	case "sudo":
		valued = "ugCD"
	case "xargs":
		valued = "adEILnPs"
	case "timeout":
		valued, operands = "ks", 1
	default:
		return nil
	}
	at := 1
	for ; at < len(argv) && (strings.HasPrefix(argv[at], "-") || strings.Contains(argv[at], "=")); at++ {
		if option := argv[at]; len(option) == 2 && option[0] == '-' && strings.Contains(valued, option[1:]) {
			at++
		}
	}
	return argv[min(at+operands, len(argv)):]
}

// fields expands quotes, braces and known variables. A word that needs more than that is kept as it is written.
func (s *script) fields(words ...*syntax.Word) (out []string) {
	config := &expand.Config{NoUnset: true, Env: expand.FuncEnviron(func(name string) string {
		if value, ok := s.values[name]; ok {
			return value
		}
		return os.Getenv(name)
	})}
	for _, word := range words {
		if isPlain(word.Parts) {
			if fields, err := expand.Fields(config, word); err == nil {
				out = append(out, fields...)
				continue
			}
		}
		var written strings.Builder
		_ = syntax.NewPrinter().Print(&written, word) // a Builder cannot fail
		out = append(out, written.String())
	}
	return out
}

func isPlain(parts []syntax.WordPart) bool {
	return !slices.ContainsFunc(parts, func(part syntax.WordPart) bool {
		switch part := part.(type) {
		case *syntax.Lit:
			return strings.Count(part.Value, "{") > 4 || strings.Contains(part.Value, "{") && strings.Contains(part.Value, "..")
		case *syntax.SglQuoted:
			return false
		case *syntax.DblQuoted:
			return !isPlain(part.Parts)
		case *syntax.ParamExp:
			return part.Param == nil || part.Excl || part.Length || part.Index != nil || part.Slice != nil || part.Repl != nil || part.Exp != nil
		}
		return true
	})
}

func isBuiltin(name string) bool {
	const builtins = " : . [ alias bg bind break builtin caller cd command compgen complete continue declare dirs disown echo " +
		"enable eval exec exit export false fc fg getopts hash help history jobs kill let local logout mapfile popd printf " +
		"pushd pwd read readarray readonly return set shift shopt source test times trap true type typeset ulimit umask " +
		"unalias unset wait "
	return !strings.Contains(name, " ") && strings.Contains(builtins, " "+name+" ")
}
