// Package soak holds one test, which works ten sandboxes hard while everything around them goes wrong.
// `make soak` runs it for SOAK, and `make test-all` for half a minute.
//
// The test binary plays every part: the test itself, in namespaces of its own so that no fault reaches the
// machine; a supervisor for each sandbox, which embeds belay; and the agent inside.
package soak
