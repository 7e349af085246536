package dlp

import (
	"strings"
	"unicode"
	"unicode/utf8"
)

// emails finds mail addresses, and leaves what only looks like one: git@host, name@v1.2.3.zip, icon@2x.png.
func emails(found []Match, s string) []Match {
	for i := index(s, "@", 0); i >= 0; i = index(s, "@", i+1) {
		start := i
		for start > 0 && !isEscape(s, start-1) {
			r, size := utf8.DecodeLastRuneInString(s[:start])
			// Letters of two bytes take in accents, but not the scripts that put no space before an address.
			if (size != 2 || !unicode.IsLetter(r)) && !isDotted(s[start-1]) && r != '+' {
				break
			}
			start -= size
		}
		start = span(s, start, func(c byte) bool { return c == '.' || c == '-' || c == '+' })
		end := span(s, i+1, func(c byte) bool { return isAlnum(c) || c == '.' || c == '-' })
		domain := strings.TrimRight(s[i+1:end], ".-")
		if start < i && s[start:i] != "git" && isMailDomain(domain) && at(s, end) != '(' {
			found = append(found, Match{start, i + 1 + len(domain), "email"})
		}
	}
	return found
}

func isMailDomain(domain string) bool {
	dot := strings.LastIndexByte(domain, '.')
	if dot < 1 || !isAlnum(domain[0]) || len(domain)-dot < 3 || span(domain, dot+1, isLetter) != len(domain) {
		return false
	}
	version := strings.TrimPrefix(domain, "v")
	return !hasShape(version, "d.d") && !hasShape(version, "dd.d") && !hasShape(domain, "dx.")
}

// numberKinds are the detectors that share one pass over the digits.
type numberKinds struct{ phone, card, ssn bool }

func (k numberKinds) detector() detector {
	const shortest = len("ddd-dd-dddd")
	numberBytes := setOf(func(c byte) bool { return isDigit(c) || strings.IndexByte(" .-()", c) >= 0 })
	return func(found []Match, s string) []Match {
		for i, end := numberBytes.nextRun(s, 0, shortest); i < end; i, end = numberBytes.nextRun(s, end, shortest) {
			for ; i+shortest <= end; i++ {
				if !isDigit(s[i]) {
					continue
				}
				if m, ok := k.numberAt(s, i); ok {
					found = append(found, m)
					i = m.End
				} else {
					i = span(s, i, isDigit)
				}
			}
		}
		return found
	}
}

// numberAt judges the number whose first digit is s[i].
func (k numberKinds) numberAt(s string, i int) (Match, bool) {
	before := at(s, i-1)
	// Digits after these belong to a name, a fraction, a version or an identifier in groups.
	if !startsWord(s, i) || before == '_' || before == '.' && isDigit(at(s, i-2)) || before == '-' && isDigit(at(s, i-2)) {
		return Match{}, false
	}
	m := Match{Start: i, Kind: "phone"}
	switch digits := span(s, i, isDigit) - i; {
	case k.phone && before == '+' && startsWord(s, i-1) && internationalPhone(s[i:]) > 0:
		m.Start, m.End = i-1, i+internationalPhone(s[i:])
	case k.phone && before == '(' && at(s, i+3) == ')' && s[i] >= '2':
		m.Start, m.End = i-1, i+shapeLength(s[i:], "ddd) ddd-dddd", "ddd)ddd-dddd", "ddd) ddd dddd")
	case k.ssn && digits == 3 && isSSN(s[i:]):
		m.End, m.Kind = i+len("ddd-dd-dddd"), "ssn"
	case k.phone && (digits == 3 && s[i] >= '2' || digits == 1 && s[i] == '1' && at(s, i+1) == '-'):
		m.End = i + shapeLength(s[i:], "ddd-ddd-dddd", "ddd.ddd.dddd", "1-ddd-ddd-dddd")
	case k.card && (digits == 4 || digits >= 13 && digits <= 19):
		m.End, m.Kind = i+cardLength(s[i:], digits), "credit_card"
	}
	after := at(s, m.End)
	goesOn := isWord(after) || (after == '.' || after == '-') && isDigit(at(s, m.End+1))
	return m, m.End > i && !goesOn
}

// hasShape reports whether s starts with shape, in which d is any digit.
func hasShape(s, shape string) bool {
	for i := range len(shape) {
		if c := at(s, i); shape[i] == 'd' && !isDigit(c) || shape[i] != 'd' && c != shape[i] {
			return false
		}
	}
	return true
}

// shapeLength returns the length of the first shape that s starts with, or 0.
func shapeLength(s string, shapes ...string) int {
	for _, shape := range shapes {
		if hasShape(s, shape) {
			return len(shape)
		}
	}
	return 0
}

// isSSN leaves out the ranges that are never issued.
func isSSN(s string) bool {
	return hasShape(s, "ddd-dd-dddd") && s[0] != '9' && s[:3] != "000" && s[:3] != "666" && s[4:6] != "00" && s[7:11] != "0000"
}

// internationalPhone returns the length of the number that follows a plus sign, or 0.
func internationalPhone(s string) int {
	var digits, end int
	for i := 0; i < len(s) && i-end <= 2 && strings.IndexByte("0123456789 .-()", s[i]) >= 0; i++ {
		if s[i] == ' ' && digits >= 11 && digits+span(s, i+1, isDigit)-(i+1) > 13 || digits > 15 {
			break // another number follows
		}
		if isDigit(s[i]) {
			digits, end = digits+1, i+1
		}
	}
	dots := strings.Count(s[:end], ".")
	grouped := end > digits
	switch {
	case s[0] == '0' || dots == 1 || hasShape(s, "dddd-dd-dd"): // an offset, a fraction, a date on a line of a diff
	case s[0] == '1':
		if area := strings.TrimLeft(s[1:end], " .-("); digits == 11 && area[0] >= '2' {
			return end
		}
	case grouped && digits >= 10 && digits <= 15, digits >= 11 && digits <= 13:
		return end
	}
	return 0
}

// cardLength returns the length of the card number that s starts with, or 0. The first group has so many digits.
func cardLength(s string, digits int) int {
	n := digits
	if digits == 4 {
		n = shapeLength(s, "dddd dddd dddd dddd", "dddd-dddd-dddd-dddd", "dddd dddddd ddddd", "dddd-dddddd-ddddd",
			"dddd dddddd dddd", "dddd-dddddd-dddd")
	}
	sum, count := 0, 0
	for i := n - 1; i >= 0; i-- {
		if isDigit(s[i]) {
			d := int(s[i]-'0') << (count % 2)
			sum, count = sum+d/10+d%10, count+1
		}
	}
	if n == 0 || sum%10 != 0 || !isIssued(s[:4], count) {
		return 0
	}
	return n
}

// isIssued reports whether a card network uses numbers of this length that start so. The checksum alone
// would pass one long number in ten.
func isIssued(start string, digits int) bool {
	within := func(low, high string) bool { return start >= low && start <= high }
	switch digits {
	case 13: // Visa
		return start[0] == '4'
	case 14: // Diners Club
		return within("3000", "3059") || within("3600", "3699") || within("3800", "3899")
	case 15: // American Express
		return within("3400", "3499") || within("3700", "3799")
	case 16: // Visa, Mastercard, JCB, Discover, UnionPay
		return start[0] == '4' || within("5100", "5599") || within("2221", "2720") || within("3528", "3589") ||
			start == "6011" || within("6440", "6599") || within("6200", "6299")
	}
	return digits == 19 && within("6200", "6299")
}
