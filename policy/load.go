package policy

// loaded is what a Policy knows about where it came from.
type loaded struct {
	workspace string   // absolute, with symlinks resolved; empty after Parse
	protected []string // the policy files in use that are in the workspace, from its root
}
