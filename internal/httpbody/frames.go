package httpbody

// Frames follows the frames in one direction of a WebSocket (RFC 6455), however the bytes are cut.
type Frames struct {
	First  byte // of the current frame's header: its final bit and its opcode
	Masked bool

	header []byte // so far, of the next frame
	left   uint64 // of the current frame's payload
}

// Between reports whether the bytes so far end with a whole frame.
func (f *Frames) Between() bool { return f.left == 0 && len(f.header) == 0 }

// Next takes a byte of a header or a piece of a payload from the start of b.
func (f *Frames) Next(b []byte) (payload, rest []byte) {
	if f.left > 0 {
		n := min(f.left, uint64(len(b)))
		f.left -= n
		return b[:n], b[n:]
	}
	const maskedBit, keySize = 0x80, 4
	f.header = append(f.header, b[0])
	if h := f.header; len(h) >= 2 {
		length, extra := uint64(h[1]&^maskedBit), 0
		if length >= 126 { // the length follows, in 2 bytes or in 8
			length, extra = 0, 2+6*int(length-126)
		}
		if len(h) == 2+extra+keySize*int(h[1]/maskedBit) {
			for _, c := range h[2 : 2+extra] {
				length = length<<8 | uint64(c)
			}
			f.header, f.First, f.Masked, f.left = h[:0], h[0], h[1] >= maskedBit, length
		}
	}
	return nil, b[1:]
}
