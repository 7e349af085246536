# Limits through the binary, on cgroup v2.
limit() { echo "limits: {$1}" >../policy.yaml; }
run() { belay run --policy ../policy.yaml -- "$@" 2>../err; }

limit 'memory: 64MiB, cpu: 1.5, pids: 64'
run dd if=/dev/zero of=/dev/null bs=16M count=1
exits 137 run dd if=/dev/zero of=/dev/null bs=100M count=1
has ../err 'reached limits.memory (64 MiB)'
exits 2 run dash -c 'while :; do sleep 600 & done'
has ../err 'reached limits.pids (64)'

# systemd does not give users the io controller.
limit 'io_write: 1MiB'
if [ "$UID" = 0 ]; then
	run dd if=/dev/zero of=file bs=1M count=2
	has ../err 'reached limits.io_write'
else
	exits 125 run touch ran
	has ../err 'Delegate=cpu io memory pids'
	test ! -e ran

	limit 'memory: 64MiB'
	XDG_RUNTIME_DIR=$HOME exits 125 run true
	has ../err 'enable-linger'
fi

# A cgroup that is already delegated is used as it is.
[ "$UID" = 0 ] && manager=--system || manager=--user
limit 'memory: 64MiB'
systemd-run $manager -q --scope -p Delegate=yes bash -eux -c '
	own=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
	belay run -q --policy ../policy.yaml -- true
	ls $own >../left'
exits 1 grep belay-run ../left
