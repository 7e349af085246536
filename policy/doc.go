// Package policy turns YAML into a Policy, and makes every decision that a gate enforces. A decision does no I/O and
// logs nothing. The package trusts neither the paths, hosts and arguments that it is asked about, nor a workspace's
// belay.yaml: see Policy.Grants.
//
// Settings describes every key. Load reads the layers (load.go), decodes each over those below it (merge.go,
// decode.go) and compiles the result. The decisions are Policy.File and its neighbours for the workspace (file.go,
// guards.go, git*.go), Policy.Connect, Policy.Address and Policy.Request for the network, and Policy.Command.
package policy
