package policy

import (
	"net/netip"
	"time"

	"github.com/belay-sandbox/belay/internal/unit"
)

// Settings holds every key of the policy file, with all layers merged.
//
// The struct tags are the only description of the keys. Decoding, merging,
// printing, the JSON Schema, trust and reloading all read them:
//
//	key    the YAML name, and ",required" if it must be given
//	short  present on a first key, if a plain value in place of the mapping stands for it
//	doc    one line for editors
//	enum   the accepted words, from the tightest to the loosest
//	check  what a string must look like (see checkText)
//	trust  which changes only tighten (see widens); by default none does
//	live   present if a running session follows a change
type Settings struct {
	Version     int          `key:"version" trust:"free" live:"" doc:"The version of this format, which is 1."`
	Extends     []string     `key:"extends" check:"text" trust:"free" live:"" doc:"Built-in presets or files to build on, lowest first."`
	Filesystem  Filesystem   `key:"filesystem" doc:"The workspace, and what else of the host is visible."`
	Network     Network      `key:"network" doc:"Which hosts can be reached."`
	Commands    Commands     `key:"commands" doc:"Which programs can run."`
	Env         Env          `key:"env" doc:"The sandbox's environment variables."`
	Credentials []Credential `key:"credentials" doc:"Secrets that the sandbox can use but not see."`
	LLM         LLM          `key:"llm" doc:"Traffic to model providers."`
	Approvals   Approvals    `key:"approvals" doc:"Questions that wait for a person."`
	Limits      Limits       `key:"limits" doc:"Resource limits. Zero means none."`
	Syscalls    Syscalls     `key:"syscalls" doc:"Changes to the default seccomp filter."`
	Audit       Audit        `key:"audit" doc:"The log."`
	Tests       []Test       `key:"tests" trust:"free" live:"" doc:"Expectations that belay policy test checks."`
}

// Filesystem is the filesystem section.
type Filesystem struct {
	Workspace   Access            `key:"workspace" enum:"none,ro,rw" trust:"order" live:"" doc:"What a path gets when no rule matches; none mounts an empty scratch folder."`
	ReadOnly    bool              `key:"read_only" trust:"higher" live:"" doc:"Refuse every change to the workspace, whatever the rules say."`
	MountAt     string            `key:"mount_at" check:"absolute" doc:"Where the workspace appears inside. Default: at its host path."`
	Rules       []FileRule        `key:"rules" live:"" doc:"Permissions by path. The first match wins."`
	Guards      Guards            `key:"guards" live:"" doc:"Built-in lists that only take permissions away."`
	SoftDelete  SoftDelete        `key:"soft_delete" doc:"The trash, and so undo."`
	Unprotected []string          `key:"unprotected" check:"folder" doc:"Workspace folders with native speed, and no rules, guards or undo."`
	Home        Home              `key:"home" doc:"The private $HOME: session, workspace or shared:NAME."`
	HomeCopy    []string          `key:"home_copy" check:"homepath" doc:"Files and folders of your home to copy into the private one, without their secrets."`
	HomeFiles   map[string]string `key:"home_files" check:"homepath" doc:"Files to make in the private home. ${NAME} is the stand-in of a credential."`
	HomeLogins  []string          `key:"home_logins" check:"homepath" doc:"Files of the private home that are the same in every workspace that names them."`
	TmpSize     Size              `key:"tmp_size" trust:"lower" doc:"The size of the private /tmp."`
	Mounts      []Mount           `key:"mounts" doc:"Host paths to show inside, with no rules or undo."`
	Sockets     []string          `key:"sockets" check:"hostpath" doc:"Unix sockets of the host that can be reached."`
	Devices     []string          `key:"devices" check:"hostpath" doc:"Devices of the host that can be opened."`
}

// Access says how the workspace or a mount is exposed.
type Access string

// The kinds of Access.
const (
	AccessNone    Access = "none"
	AccessRO      Access = "ro"
	AccessRW      Access = "rw"
	AccessOverlay Access = "overlay"
	AccessTmpfs   Access = "tmpfs"
)

// A FileRule gives the paths that match a pattern their permissions.
type FileRule struct {
	Pattern     string `key:"pattern,required" check:"pattern" doc:"A pattern as in .gitignore."`
	Permissions Perm   `key:"permissions" doc:"What is allowed: read, write, create, delete."`
	Ask         Perm   `key:"ask" doc:"What waits for a person."`
	Hidden      bool   `key:"hidden" doc:"Make the path absent, not merely unreadable."`
	Reason      string `key:"reason" doc:"Told to whoever is refused."`
	Origin      Origin
}

// Guards holds the two built-in lists.
type Guards struct {
	Secrets      Guard `key:"secrets" doc:"Existing .env files, private keys and credential files cannot be read or changed."`
	HostExecuted Guard `key:"host_executed" doc:"What the host would run later cannot be made or changed."`
}

// A Guard is written as true, false, or a mapping with exceptions.
type Guard struct {
	Enabled bool     `key:"enabled" short:"" trust:"higher" doc:"Whether the guard is on."`
	Except  []string `key:"except" check:"pattern" doc:"Patterns that the guard leaves alone."`
}

// SoftDelete configures the trash.
type SoftDelete struct {
	Enabled bool `key:"enabled" trust:"higher" doc:"Keep whatever is deleted or overwritten."`
	// TrashPath is an absolute host path, or empty for the default.
	TrashPath string        `key:"trash_path" check:"trashpath" doc:"Where the trash is. A leading /workspace/ means the workspace."`
	Keep      time.Duration `key:"keep" trust:"higher" doc:"How long the trash keeps things."`
	MaxSize   Size          `key:"max_size" trust:"higher" doc:"The size above which the trash is pruned."`
	Exclude   []string      `key:"exclude" check:"pattern" live:"" doc:"Patterns that are not worth keeping."`
}

// A Mount shows a host path inside the sandbox, at the same place.
type Mount struct {
	Path   string `key:"path,required" short:"" check:"hostpath" doc:"The host path."`
	Access Access `key:"access" enum:"tmpfs,ro,overlay,rw" doc:"Default: ro. With overlay, writes stay inside; tmpfs is an empty folder."`
	Origin Origin
}

// Network is the network section.
type Network struct {
	Mode          NetworkMode `key:"mode" enum:"none,allowlist,ask,open" trust:"order" live:"" doc:"What happens to a host that is not listed."`
	Allowed       []HostRule  `key:"allowed" live:"" doc:"Hosts that can be reached. The most specific entry decides."`
	Blocked       []HostRule  `key:"blocked" trust:"free" live:"" doc:"Hosts that cannot be reached, whatever is allowed."`
	HostPorts     []uint16    `key:"host_ports" doc:"Ports of the host's localhost that appear on the sandbox's."`
	Publish       []uint16    `key:"publish" doc:"Ports of the sandbox's localhost that appear on the host's."`
	LoginPorts    []uint16    `key:"login_ports" doc:"Like publish, but held on the host only while something inside listens: for a login callback."`
	DNS           DNS         `key:"dns" doc:"How allowed names are resolved."`
	UpstreamProxy string      `key:"upstream_proxy" check:"proxy" doc:"A proxy for all outgoing traffic. Default: the host's HTTPS_PROXY."`
	CAFile        string      `key:"ca_file" check:"hostpath" doc:"More roots for checking the servers whose TLS is inspected."`
	Rate          Rate        `key:"rate" trust:"lower" live:"" doc:"The most new connections, such as 600/m."`
}

// NetworkMode says what happens to a host that no entry names.
type NetworkMode string

// The network modes.
const (
	ModeNone      NetworkMode = "none"
	ModeAllowlist NetworkMode = "allowlist"
	ModeAsk       NetworkMode = "ask"
	ModeOpen      NetworkMode = "open"
)

// A HostRule is an entry of network.allowed or network.blocked. Exactly one of
// Domain and CIDR is set.
type HostRule struct {
	Domain  string       `key:"domain" short:"" doc:"A name, or *.name for its subdomains at any depth."`
	CIDR    netip.Prefix `key:"cidr" doc:"An address or a range of them."`
	Ports   []uint16     `key:"ports" doc:"Default: 80 and 443 for an allowed domain, otherwise all."`
	Private bool         `key:"private" doc:"The name may resolve to a private or loopback address."`
	Methods []string     `key:"methods" check:"method" doc:"The only HTTP methods allowed. Implies TLS inspection."`
	Paths   []string     `key:"paths" check:"urlpath" doc:"The only URL paths allowed. Implies TLS inspection."`
	Reason  string       `key:"reason" doc:"Told to whoever is refused."`
	Origin  Origin

	paths pattern
}

// DNS overrides the host's resolver and hosts file.
type DNS struct {
	Servers     []netip.AddrPort      `key:"servers" doc:"Resolvers to ask. Default: the host's."`
	Hosts       map[string]netip.Addr `key:"hosts" check:"hostname" doc:"Names with a fixed address. They must still be allowed."`
	LeftToProxy bool                  `key:"left_to_proxy" trust:"lower" doc:"Leave names to the upstream proxy without looking them up, so that their addresses are not checked."`
}

// Commands is the commands section.
type Commands struct {
	Default Effect        `key:"default" enum:"deny,ask,allow" trust:"order" live:"" doc:"What happens when no rule matches."`
	Rules   []CommandRule `key:"rules" live:"" doc:"The first match wins."`
	Gate    Gate          `key:"gate" enum:"exec,shell,off" trust:"order" doc:"Judge every program, only shell scripts, or nothing."`
	Explain bool          `key:"explain" trust:"free" live:"" doc:"Tell a refused command why, on its stderr."`
	Agents  []string      `key:"agents" check:"program" trust:"free" live:"" doc:"Programs whose children are steps."`
}

// Gate says how commands are intercepted.
type Gate string

// The command gates.
const (
	GateExec  Gate = "exec"
	GateShell Gate = "shell"
	GateOff   Gate = "off"
)

// A CommandRule decides the commands that match all of its parts.
type CommandRule struct {
	Command    []string `key:"command,required" check:"program" doc:"The program's base name, as called or after symlinks."`
	Subcommand []string `key:"subcommand" check:"glob" doc:"Globs of which one must match the first argument that is no flag and no flag's value."`
	Args       []string `key:"args" check:"glob" doc:"Globs that must appear in this order among the arguments that are not flags."`
	Flags      []string `key:"flags" check:"flag" doc:"Flags of which one must be present."`
	Decision   Effect   `key:"decision,required" enum:"deny,ask,allow" doc:"What happens on a match."`
	Reason     string   `key:"reason" doc:"Told to whoever is refused."`
	Origin     Origin

	command, subcommand, flags globs
	args                       []globs
}

// Env is the env section.
type Env struct {
	Pass []string          `key:"pass" check:"variables" doc:"Variables of the host to pass in."`
	Deny []string          `key:"deny" check:"variables" trust:"free" doc:"Variables that never pass."`
	Set  map[string]string `key:"set" check:"variable" doc:"Variables to set."`
}

// A Credential is a secret for which the sandbox holds a stand-in. Its value
// comes from File, from Command, or else from the host's variable Env.
type Credential struct {
	Env   string   `key:"env,required" check:"variable" doc:"The variable that holds the stand-in."`
	Hosts []string `key:"hosts,required" check:"host" doc:"The only hosts that get the real value."`
	File  string   `key:"file" check:"hostpath" doc:"Read the value from this file."`
	// Command is a program and its arguments. A single string in the file is
	// split into words; no shell is involved.
	Command  Argv `key:"command" doc:"Take the value from this command's output."`
	Fallback bool `key:"fallback" doc:"Use file or command only if the host's variable is unset, and go without if that fails too."`
	Origin   Origin

	secret *string // a pointer, so that printing a Credential does not print it
}

// LLM is the llm section.
type LLM struct {
	Hosts     []string `key:"hosts" check:"host" trust:"free" doc:"Model providers, whose tokens are counted."`
	MaxTokens int64    `key:"max_tokens" trust:"lower" doc:"Refuse requests once a session has used this many tokens."`
	DLP       DLP      `key:"dlp" doc:"What to keep out of requests."`
}

// DLP says what is done about private data in requests to a model.
type DLP struct {
	Mode DLPMode `key:"mode" enum:"block,redact,tokenize,off" trust:"order" doc:"With tokenize, the values are restored in the reply."`
	// Detect is never empty: it lists every detector if the policy names none.
	Detect   []string     `key:"detect" enum:"api_key,private_key,email,phone,credit_card,ssn" doc:"The built-in detectors to use. Default: all."`
	Patterns []DLPPattern `key:"patterns" trust:"free" doc:"Detectors of your own."`
}

// DLPMode says what happens to a finding.
type DLPMode string

// The DLP modes.
const (
	DLPOff      DLPMode = "off"
	DLPRedact   DLPMode = "redact"
	DLPTokenize DLPMode = "tokenize"
	DLPBlock    DLPMode = "block"
)

// A DLPPattern is a detector given as a regular expression.
type DLPPattern struct {
	Name  string `key:"name,required" check:"name" doc:"The name of a finding."`
	Regex string `key:"regex,required" check:"regex" doc:"A regular expression in RE2 syntax."`
}

// Approvals is the approvals section.
type Approvals struct {
	Timeout      time.Duration  `key:"timeout" check:"positive" trust:"free" live:"" doc:"No answer in this time means no."`
	SecondFactor SecondFactor   `key:"second_factor" enum:"webauthn,totp,none" trust:"order" doc:"What each yes must come with."`
	Files        []ApprovedFile `key:"files" live:"" doc:"File operations that need no asking any more."`
	Commands     []Argv         `key:"commands" live:"" doc:"Exact command lines that need no asking any more."`
}

// SecondFactor names the proof that an approval needs.
type SecondFactor string

// The second factors.
const (
	FactorNone     SecondFactor = "none"
	FactorTOTP     SecondFactor = "totp"
	FactorWebAuthn SecondFactor = "webauthn"
)

// An ApprovedFile answers yes in advance. It never lifts a refusal.
type ApprovedFile struct {
	Path        string `key:"path,required" check:"literal" doc:"A path from the workspace root, not a pattern."`
	Permissions Perm   `key:"permissions,required" doc:"The operations approved."`
}

// DefaultPids is the process limit where Limits.Pids is zero and a limit can be had.
const DefaultPids = 8192

// Limits is the limits section. A zero field was not asked for.
type Limits struct {
	Memory  Size          `key:"memory" trust:"lower" doc:"Memory for all processes together."`
	CPU     float64       `key:"cpu" trust:"lower" doc:"Cores."`
	Pids    int           `key:"pids" trust:"lower" doc:"Processes and threads. Default: 8192, where that can be had."`
	IORead  Size          `key:"io_read" trust:"lower" doc:"Bytes read from disk in a second."`
	IOWrite Size          `key:"io_write" trust:"lower" doc:"Bytes written to disk in a second."`
	Timeout time.Duration `key:"timeout" trust:"lower" doc:"How long a session may run."`
	Output  Size          `key:"output" trust:"lower" doc:"How much a command may print."`
	Idle    time.Duration `key:"idle" trust:"lower" doc:"How long a detached sandbox may sit unused."`
}

// Syscalls changes the default seccomp filter.
type Syscalls struct {
	Allow           []string      `key:"allow" check:"syscall" doc:"System calls to lift from the default filter."`
	Deny            []string      `key:"deny" check:"syscall" trust:"free" doc:"More system calls to refuse."`
	Action          SyscallAction `key:"action" enum:"kill,errno" trust:"order" doc:"What a refused call does."`
	NestedSandboxes bool          `key:"nested_sandboxes" trust:"lower" doc:"Let bubblewrap and its like run inside."`
}

// SyscallAction says what a refused system call does.
type SyscallAction string

// The actions on a refused system call.
const (
	ActionErrno SyscallAction = "errno"
	ActionKill  SyscallAction = "kill"
)

// Audit is the audit section.
type Audit struct {
	Reads bool   `key:"reads" trust:"higher" doc:"Log reads too."`
	Path  string `key:"path" check:"hostpath" doc:"A file to write the log to."`
}

// A Test expects an effect for one operation. Exactly one operation is set.
type Test struct {
	Read    string `key:"read" doc:"A path from the workspace root."`
	Write   string `key:"write" doc:"A path from the workspace root."`
	Create  string `key:"create" doc:"A path from the workspace root; a folder ends with a slash."`
	Delete  string `key:"delete" doc:"A path from the workspace root; a folder ends with a slash."`
	Connect string `key:"connect" doc:"host:port, a URL, or a method and a URL."`
	Run     string `key:"run" doc:"A command line."`
	Expect  Effect `key:"expect,required" enum:"deny,ask,allow" doc:"The expected decision."`
	Origin  Origin
}

func defaults() Settings {
	return Settings{
		Version: 1,
		Filesystem: Filesystem{
			Workspace:  AccessRW,
			Guards:     Guards{Secrets: Guard{Enabled: true}, HostExecuted: Guard{Enabled: true}},
			SoftDelete: SoftDelete{Enabled: true, Keep: 14 * unit.Day, MaxSize: 10 << 30},
			Home:       HomeWorkspace,
		},
		Network:   Network{Mode: ModeAllowlist},
		Commands:  Commands{Default: Allow, Gate: GateExec, Explain: true},
		LLM:       LLM{DLP: DLP{Mode: DLPOff}},
		Approvals: Approvals{Timeout: 2 * time.Minute, SecondFactor: FactorNone},
		Syscalls:  Syscalls{Action: ActionErrno},
	}
}
