package wire

import (
	"errors"
	"reflect"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/belay-sandbox/belay/internal/testenv"
)

type inner struct {
	Text  string
	Small int8
	Flags [3]bool
}

type outer struct {
	Inner   inner
	Number  int64
	Count   uint32
	Part    float64
	Data    []byte
	List    []inner
	Maybe   *int
	Further []*inner
}

type stamped struct {
	outer // unexported, so left out
	At    time.Time
	Do    func()
}

func TestAMessageArrivesAsItWasSent(t *testing.T) {
	testenv.Seed(t)
	rapid.Check(t, func(t *rapid.T) {
		sent := rapid.Make[outer]().Draw(t, "message")
		sent.Inner.Text += string(sent.Data) // not UTF-8
		got := outer{Count: 7}
		data := appendValue(nil, reflect.ValueOf(sent))
		if err := decode(data, reflect.ValueOf(&got).Elem()); err != nil {
			t.Fatal(err)
		}
		for _, o := range []*outer{&sent, &got} { // an empty list is as good as none
			o.Data, o.List, o.Further = append([]byte(nil), o.Data...), append([]inner(nil), o.List...), append([]*inner(nil), o.Further...)
		}
		if !reflect.DeepEqual(got, sent) {
			t.Fatalf("got %+v", got)
		}
		cut := rapid.IntRange(0, len(data)-1).Draw(t, "cut")
		if err := decode(data[:cut], reflect.ValueOf(&got).Elem()); !errors.Is(err, errMalformed) {
			t.Fatalf("the first %d of %d bytes: %v", cut, len(data), err)
		}
	})
}

func TestATimeArrivesAndFunctionsAndPrivateFieldsDoNot(t *testing.T) {
	sent, got := stamped{outer{Number: 1}, time.Unix(1e9, 5), func() {}}, stamped{}
	err := decode(appendValue(nil, reflect.ValueOf(sent)), reflect.ValueOf(&got).Elem())
	if err != nil || !got.At.Equal(sent.At) || got.Do != nil || got.Number != 0 {
		t.Errorf("got %+v, %v", got, err)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(appendValue(nil, reflect.ValueOf(outer{List: []inner{{Text: "a"}}, Maybe: new(0)})))
	f.Add([]byte{1, 0, 0})
	f.Add([]byte{3, 0, 0})
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, into := range []reflect.Value{reflect.ValueOf(new(outer)).Elem(), reflect.ValueOf(new(stamped)).Elem()} {
			if decode(data, into) != nil {
				continue
			}
			if err := decode(appendValue(nil, into), into); err != nil {
				t.Errorf("what was read cannot be sent on: %v", err)
			}
		}
	})
}
