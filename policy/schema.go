package policy

import (
	"encoding/json"
	"reflect"
	"time"
)

type object = map[string]any

// Schema returns a JSON Schema of the policy file, for editors. It knows the keys and their shapes; only Load
// knows all that a value must be.
func Schema() []byte {
	schema := schemaOf(reflect.TypeFor[Settings](), key{})
	schema["$schema"], schema["title"] = "http://json-schema.org/draft-07/schema#", "belay policy"
	schema["type"] = []string{"object", "null"}
	data, _ := json.MarshalIndent(schema, "", "  ") // only maps, lists and strings
	return append(data, '\n')
}

func schemaOf(t reflect.Type, k key) object {
	either := func(a, b object) object { return object{"anyOf": []object{a, b}} }
	oneOrMany := func(item object) object { return either(object{"type": "array", "items": item}, item) }
	scalar := object{"type": []string{"string", "number", "boolean"}}
	switch t {
	case reflect.TypeFor[Perm]():
		return oneOrMany(object{"enum": permNames()})
	case reflect.TypeFor[Size](), reflect.TypeFor[Rate](), reflect.TypeFor[time.Duration]():
		return either(object{"type": "string", "pattern": "^[0-9.]"}, object{"type": "integer", "minimum": 0})
	case reflect.TypeFor[Home]():
		return either(object{"enum": []Home{HomeSession, HomeWorkspace}}, object{"type": "string", "pattern": "^shared:"})
	case reflect.TypeFor[uint16]():
		return object{"type": "integer", "minimum": 1, "maximum": 65535}
	}
	switch {
	case isMapping(t):
		properties, required := object{}, []string{}
		for _, sub := range keysOf(t, k.path) {
			property := schemaOf(sub.typ, sub)
			property["description"], properties[sub.name] = sub.tag.Get("doc"), property
			if sub.required {
				required = append(required, sub.name)
			}
		}
		mapping := object{"type": "object", "properties": properties, "required": required, "additionalProperties": false}
		if short, ok := properties[shortKey(t)].(object); ok {
			return either(mapping, short)
		}
		return mapping
	case t.Kind() == reflect.Slice:
		return oneOrMany(schemaOf(t.Elem(), k))
	case t.Kind() == reflect.Map:
		return object{"type": "object", "additionalProperties": scalar}
	case t.Kind() == reflect.Bool:
		return object{"type": "boolean"}
	case t.Kind() == reflect.Int || t.Kind() == reflect.Int64:
		return object{"type": "integer", "minimum": 0}
	case t.Kind() == reflect.Float64:
		return object{"type": "number", "minimum": 0}
	case k.enum() != nil:
		return object{"enum": k.enum()}
	case k.path == "extends":
		return object{"type": "string", "examples": presetNames()}
	}
	return scalar
}
