package policy_test

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"go.yaml.in/yaml/v3"

	"github.com/belay-sandbox/belay/internal/schema"
	"github.com/belay-sandbox/belay/internal/testenv"
	"github.com/belay-sandbox/belay/policy"
)

// manualPolicies returns the YAML blocks of docs/policy.md.
func manualPolicies(t testing.TB) (blocks []string) {
	t.Helper()
	page, err := os.ReadFile(filepath.Join(testenv.Repo(t), "docs/policy.md"))
	testenv.Must(t, err)
	for _, m := range regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(page, -1) {
		blocks = append(blocks, string(m[1]))
	}
	return blocks
}

// reference returns the block of the manual that has every key.
func reference(t testing.TB) string {
	t.Helper()
	for _, block := range manualPolicies(t) {
		if strings.HasPrefix(block, "version:") {
			return strings.Replace(block, "extends:", "#", 1)
		}
	}
	t.Fatal("docs/policy.md has no block that starts with version")
	return ""
}

func TestTheManualsPoliciesLoadAndPass(t *testing.T) {
	for _, block := range manualPolicies(t) {
		passes(t, loadedWith(t, policy.Options{}, map[string]string{"belay.yaml": block, "team.yaml": ""}))
	}
}

func TestTheManualHasEveryKey(t *testing.T) {
	var document any
	testenv.Must(t, yaml.Unmarshal(schema.JSON(), &document))
	block := manualPolicies(t)
	var walk func(node any)
	walk = func(node any) {
		switch node := node.(type) {
		case []any:
			for _, item := range node {
				walk(item)
			}
		case map[string]any:
			keys, _ := node["properties"].(map[string]any)
			for name := range keys {
				if !regexp.MustCompile(`\b` + name + `:`).MatchString(strings.Join(block, "")) {
					t.Errorf("no example in docs/policy.md has the key %q", name)
				}
			}
			for _, child := range node {
				walk(child)
			}
		}
	}
	walk(document)
}

func TestSchemaAgreesWithTheLoader(t *testing.T) {
	document, err := jsonschema.UnmarshalJSON(bytes.NewReader(schema.JSON()))
	testenv.Must(t, err)
	compiler := jsonschema.NewCompiler()
	testenv.Must(t, compiler.AddResource("belay.json", document))
	compiled, err := compiler.Compile("belay.json")
	testenv.Must(t, err)

	samples := []string{
		"", reference(t), string(parsed(t, reference(t)).YAML()), "network: {allowed: a.test}", "filesystem: {guards: {secrets: false}}",
		"nonsense: 1", "network: {mode: closed}", "network: {publish: 0}", "limits: {memory: lots}", "audit: {reads: 2}",
		"filesystem: {rules: [{permissions: [read]}]}", "filesystem: {rules: [{pattern: a, permissions: [run]}]}",
	}
	for _, glob := range []string{"examples/*.yaml", "internal/preset/*.yaml"} {
		files, _ := filepath.Glob(filepath.Join(testenv.Repo(t), glob))
		for _, file := range files {
			data, err := os.ReadFile(file)
			testenv.Must(t, err)
			samples = append(samples, string(data))
		}
	}
	for _, sample := range samples {
		var value any
		testenv.Must(t, yaml.Unmarshal([]byte(sample), &value))
		_, byLoader := policy.Parse([]byte(sample))
		if bySchema := compiled.Validate(value); (bySchema == nil) != (byLoader == nil) {
			t.Errorf("%.200s\nschema: %v\nloader: %v", sample, bySchema, byLoader)
		}
	}
}
