// Package schema describes the policy file to editors, from the struct tags of policy.Settings.
package schema

import (
	"encoding/json"
	"reflect"
	"strings"
	"time"

	"github.com/belay-sandbox/belay/internal/preset"
	"github.com/belay-sandbox/belay/policy"
)

type object = map[string]any

// JSON returns a JSON Schema. It knows the keys and their shapes; only policy.Load knows all that a value must be.
func JSON() []byte {
	schema := schemaOf(reflect.TypeFor[policy.Settings](), "")
	schema["$schema"], schema["title"] = "http://json-schema.org/draft-07/schema#", "belay policy"
	schema["type"] = []string{"object", "null"}
	data, _ := json.MarshalIndent(schema, "", "  ") // only maps, lists and strings
	return append(data, '\n')
}

func schemaOf(t reflect.Type, tag reflect.StructTag) object {
	either := func(a, b object) object { return object{"anyOf": []object{a, b}} }
	oneOrMany := func(item object) object { return either(object{"type": "array", "items": item}, item) }
	scalar := object{"type": []string{"string", "number", "boolean"}}
	switch t {
	case reflect.TypeFor[policy.Perm]():
		return oneOrMany(object{"enum": strings.Split((^policy.Perm(0)).String(), ", ")})
	case reflect.TypeFor[policy.Size](), reflect.TypeFor[policy.Rate](), reflect.TypeFor[time.Duration]():
		return either(object{"type": "string", "pattern": "^[0-9.]"}, object{"type": "integer", "minimum": 0})
	case reflect.TypeFor[policy.Home]():
		return either(object{"enum": []policy.Home{policy.HomeSession, policy.HomeWorkspace}}, object{"type": "string", "pattern": "^shared:"})
	case reflect.TypeFor[uint16]():
		return object{"type": "integer", "minimum": 1, "maximum": 65535}
	}
	switch {
	case t.Kind() == reflect.Struct && t.Field(0).Tag.Get("key") != "":
		properties, required := object{}, []string{}
		for field := range t.Fields() {
			name, isRequired := strings.CutSuffix(field.Tag.Get("key"), ",required")
			if isRequired {
				required = append(required, name)
			}
			if name != "" {
				property := schemaOf(field.Type, field.Tag)
				property["description"], properties[name] = field.Tag.Get("doc"), property
			}
		}
		mapping := object{"type": "object", "properties": properties, "required": required, "additionalProperties": false}
		if _, short := t.Field(0).Tag.Lookup("short"); short {
			return either(mapping, schemaOf(t.Field(0).Type, t.Field(0).Tag))
		}
		return mapping
	case t.Kind() == reflect.Slice:
		return oneOrMany(schemaOf(t.Elem(), tag))
	case t.Kind() == reflect.Map:
		return object{"type": "object", "additionalProperties": scalar}
	case t.Kind() == reflect.Bool:
		return object{"type": "boolean"}
	case t.Kind() == reflect.Int || t.Kind() == reflect.Int64:
		return object{"type": "integer", "minimum": 0}
	case t.Kind() == reflect.Float64:
		return object{"type": "number", "minimum": 0}
	case tag.Get("enum") != "":
		return object{"enum": strings.Split(tag.Get("enum"), ",")}
	case tag.Get("key") == "extends":
		return object{"type": "string", "examples": preset.Names()}
	}
	return scalar
}
