package wire

import (
	"encoding"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"reflect"
)

// The encoding is made for the first message: gob spends a millisecond describing and compiling types, and JSON
// cannot carry an argument that is not UTF-8. A number is a varint, and a string or a list is its length and its
// parts. A struct is a position and a value for each exported field that is set, then a zero; functions are left out.

var errMalformed = errors.New("a malformed message")

func appendValue(b []byte, v reflect.Value) []byte {
	switch kind := v.Kind(); {
	case kind == reflect.Bool && v.Bool():
		return append(b, 1)
	case kind == reflect.Bool:
		return append(b, 0)
	case v.CanInt():
		return binary.AppendUvarint(b, uint64(v.Int()))
	case v.CanUint():
		return binary.AppendUvarint(b, v.Uint())
	case v.CanFloat():
		return binary.AppendUvarint(b, math.Float64bits(v.Float()))
	case kind == reflect.String:
		return appendBytes(b, v.String())
	case isBytes(v):
		return appendBytes(b, v.Bytes())
	case kind == reflect.Slice || kind == reflect.Array:
		b = binary.AppendUvarint(b, uint64(v.Len()))
		for i := range v.Len() {
			b = appendValue(b, v.Index(i))
		}
		return b
	case kind == reflect.Pointer && v.IsNil():
		return append(b, 0)
	case kind == reflect.Pointer:
		return appendValue(append(b, 1), v.Elem())
	case kind == reflect.Struct:
		return appendStruct(b, v)
	}
	panic(fmt.Sprintf("wire: a message cannot hold a %s", v.Type()))
}

func appendStruct(b []byte, v reflect.Value) []byte {
	if v.Type().Implements(reflect.TypeFor[encoding.BinaryMarshaler]()) { // time.Time
		data, _ := v.Interface().(encoding.BinaryMarshaler).MarshalBinary() // the receiver refuses what is left of a failure
		return appendBytes(b, data)
	}
	for i := range v.NumField() {
		if field := v.Field(i); field.CanInterface() && field.Kind() != reflect.Func && !field.IsZero() {
			b = appendValue(binary.AppendUvarint(b, uint64(i+1)), field)
		}
	}
	return append(b, 0)
}

func appendBytes[T string | []byte](b []byte, data T) []byte {
	return append(binary.AppendUvarint(b, uint64(len(data))), data...)
}

func isBytes(v reflect.Value) bool {
	return v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8
}

// A decoder reads zeros once it has failed.
type decoder struct {
	rest   []byte
	failed bool
}

func decode(data []byte, into reflect.Value) error {
	d := decoder{rest: data}
	into.SetZero()
	if d.value(into); d.failed || len(d.rest) > 0 {
		return errMalformed
	}
	return nil
}

// number reads one that is no greater than limit.
func (d *decoder) number(limit uint64) uint64 {
	n, size := binary.Uvarint(d.rest)
	if d.failed = d.failed || size <= 0 || n > limit; d.failed {
		return 0
	}
	d.rest = d.rest[size:]
	return n
}

// length reads the number of parts that follow, each of which takes a byte or more.
func (d *decoder) length() int {
	n := d.number(math.MaxUint64)
	if d.failed = d.failed || n > uint64(len(d.rest)); d.failed {
		return 0
	}
	return int(n)
}

func (d *decoder) bytes() (data []byte) {
	n := d.length()
	data, d.rest = d.rest[:n:n], d.rest[n:]
	return data
}

func (d *decoder) value(v reflect.Value) {
	switch kind := v.Kind(); {
	case !v.CanSet():
		d.failed = true
	case kind == reflect.Bool:
		v.SetBool(d.number(1) == 1)
	case v.CanInt():
		v.SetInt(int64(d.number(math.MaxUint64)))
	case v.CanUint():
		v.SetUint(d.number(math.MaxUint64))
	case v.CanFloat():
		v.SetFloat(math.Float64frombits(d.number(math.MaxUint64)))
	case kind == reflect.String:
		v.SetString(string(d.bytes()))
	case isBytes(v):
		v.SetBytes(d.bytes())
	case kind == reflect.Slice || kind == reflect.Array:
		n := d.length()
		if kind == reflect.Slice {
			v.Grow(n)
			v.SetLen(n)
		}
		for i := range min(n, v.Len()) {
			d.value(v.Index(i))
		}
	case kind == reflect.Pointer:
		if d.number(1) == 1 {
			v.Set(reflect.New(v.Type().Elem()))
			d.value(v.Elem())
		}
	case kind == reflect.Struct:
		d.fields(v)
	default:
		d.failed = true
	}
}

func (d *decoder) fields(v reflect.Value) {
	if own, ok := v.Addr().Interface().(encoding.BinaryUnmarshaler); ok {
		d.failed = own.UnmarshalBinary(d.bytes()) != nil || d.failed
		return
	}
	for i := d.number(uint64(v.NumField())); i > 0; i = d.number(uint64(v.NumField())) {
		d.value(v.Field(int(i - 1)))
	}
}
