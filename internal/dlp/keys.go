package dlp

import "strings"

const (
	minKey        = 20       // no detector takes anything shorter for an API key
	maxPrivateKey = 16 << 10 // more than an RSA key of 16,384 bits takes
)

// keyShape tells from a vendor's prefix how a key at the start of s goes on: with at least rest bytes of a class.
func keyShape(s string) (prefix, rest int, class func(byte) bool) {
	has := func(prefixes ...string) bool {
		for _, p := range prefixes {
			if s[0] == p[0] && strings.HasPrefix(s, p) {
				prefix = len(p)
				return true
			}
		}
		return false
	}
	switch {
	case has("AKIA", "ASIA"):
		rest, class = 16, func(c byte) bool { return isUpper(c) || isDigit(c) }
	case has("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "npm_", "hf_", "gsk_", "xai-", "dop_v1_", "shpat_"):
		rest, class = 30, isAlnum
	case has("sk_live_", "sk_test_", "rk_live_", "rk_test_", "whsec_"):
		rest, class = 20, isAlnum
	case has("sk-", "github_pat_", "glpat-", "xoxb-", "xoxp-", "xoxa-", "xoxs-", "xapp-", "AIza", "GOCSPX-", "pypi-AgE"):
		rest, class = 20, isKey
	case has("ya29.", "SG."):
		rest, class = 50, isDotted
	}
	return prefix, rest, class
}

// apiKeys returns the detector of keys, which it knows by a vendor's prefix or by what they are called.
func apiKeys() detector {
	keyBytes := setOf(func(c byte) bool { return isDotted(c) || c == '+' || c == '/' })
	return func(found []Match, s string) []Match {
		for i, end := keyBytes.nextRun(s, 0, minKey); i < end; i, end = keyBytes.nextRun(s, end, minKey) {
			if n := namedKeyAt(s, i); n > 0 {
				found = append(found, Match{i, i + n, "api_key"})
			}
			for ; i+minKey <= end; i++ {
				if !startsWord(s, i) {
					continue
				}
				if n, ok := keyAt(s[i:end]); ok {
					found = append(found, Match{i, i + n, "api_key"})
					i += n
				} else if n > 256 {
					i += n // a long near miss is not read again from each word in it
				}
			}
		}
		return found
	}
}

// keyAt reports whether s starts with a prefixed key or a JSON web token, and how much of s it took to tell.
func keyAt(s string) (n int, ok bool) {
	if strings.HasPrefix(s, "eyJ") {
		if n = span(s, 0, isKey); !strings.HasPrefix(s[n:], ".eyJ") {
			return n, false
		}
		if n = span(s, n+1, isKey); at(s, n) != '.' {
			return n, false
		}
		return span(s, n+1, isKey), true
	}
	prefix, rest, class := keyShape(s)
	if class == nil {
		return 0, false
	}
	n = span(s, prefix, class)
	body := strings.TrimRight(s[prefix:n], ".")
	return prefix + len(body), len(body) >= rest && !isAlnum(at(s, n)) && !isWords(body)
}

// isWords tells a name such as learn-a-library-in-21-days from the random part of a key.
func isWords(s string) bool {
	var upper, lower bool
	for i := range len(s) {
		upper, lower = upper || isUpper(s[i]), lower || isLower(s[i])
	}
	for i := 0; i < len(s); i++ {
		start := i
		if i = span(s, i, isAlnum); i-start >= 16 {
			return false
		}
	}
	return !upper || !lower
}

// namedKeyAt returns the length of the value at s[i] after API_KEY=, "client_secret": or Bearer, or else 0.
func namedKeyAt(s string, i int) int {
	const gap = " \t\"'\\"
	before := strings.TrimRight(s[:i], gap)
	name := strings.TrimRight(before, ":=")
	if !strings.HasSuffix(before, "Bearer") && (len(name) == len(before) || !namesKey(strings.TrimRight(name, gap))) {
		return 0
	}
	end := span(s, i, func(c byte) bool { return isKey(c) || c == '+' || c == '/' })
	if end-i < minKey || at(s, end) == '(' || !isRandom(s[i:end]) {
		return 0
	}
	return span(s, end, func(c byte) bool { return c == '=' }) - i
}

func namesKey(before string) bool {
	for _, name := range []string{
		"apikey", "api_key", "api-key", "secret", "secretkey", "secret_key", "accesskey", "access_key", "token",
	} {
		if len(before) >= len(name) && strings.EqualFold(before[len(before)-len(name):], name) {
			return true
		}
	}
	return false
}

// isRandom tells a generated value from a variable's name, by how often it changes between digits, capitals
// and small letters.
func isRandom(s string) bool {
	changes := 0
	for i := 1; i < len(s); i++ {
		if isDigit(s[i]) != isDigit(s[i-1]) || isUpper(s[i]) && isLower(s[i-1]) {
			changes++
		}
	}
	return changes*5 >= len(s) && strings.ContainsAny(s, "0123456789")
}

// privateKeys finds PEM, OpenSSH and PGP private keys, also those whose end was cut off.
func privateKeys(found []Match, s string) []Match {
	const begin, dashes = "-----BEGIN ", "-----"
	for i := index(s, begin, 0); i >= 0; i = index(s, begin, i+1) {
		block := s[i:min(len(s), i+maxPrivateKey)]
		body := index(block, dashes, len(begin))
		if body < 0 || body > 64 || !strings.Contains(block[:body], "PRIVATE KEY") {
			continue
		}
		body += len(dashes)
		footer := index(block, dashes, body)
		if footer >= 0 {
			block = block[:footer]
		}
		end := keyMaterial(block, body)
		if end < 0 {
			continue // code that only mentions the header
		}
		if footer >= 0 && footer-end < 128 && strings.HasPrefix(s[i+footer:], "-----END ") {
			end = footer
			if last := index(s[i:min(len(s), i+footer+80)], dashes, footer+len(dashes)); last >= 0 {
				end = last + len(dashes)
			}
		}
		found = appendKey(found, s, i, i+end)
	}
	return found
}

// keyMaterial returns the end of the lines of base64 that follow block[:from], or -1 if there are none.
func keyMaterial(block string, from int) int {
	end, room := -1, 200 // for the headers of an encrypted key
	for i := from; i < len(block) && i-from <= room; i++ {
		start := i
		i = span(block, i, isBase64)
		if i-start >= 40 {
			end, from, room = i, i, 32 // for indentation, quotes or a line number
		} else if i > start && start == end+1 && block[end] == '\n' && (i == len(block) || block[i] == '\n') {
			return i // the short last line
		}
	}
	return end
}

// appendKey adds s[start:end] as one match, or line by line if a tool has numbered the lines. The numbers
// must stay out of a token's value, or they would be written into the file when the token is restored.
func appendKey(found []Match, s string, start, end int) []Match {
	for i := index(s[:end], "\n", start); i >= 0; i = index(s[:end], "\n", i+1) {
		number := span(s, i+1, func(c byte) bool { return c == ' ' })
		rest := span(s, number, isDigit)
		for _, mark := range []string{"\t", "→", ": ", ":", "| "} {
			if rest > number && strings.HasPrefix(s[min(rest, end):end], mark) {
				if start < i {
					found = append(found, Match{start, i, "private_key"})
				}
				start = rest + len(mark)
				break
			}
		}
	}
	if start < end {
		found = append(found, Match{start, end, "private_key"})
	}
	return found
}
