# The unit tests of internal/limits, on cgroup v2, through a scope from systemd.
limits.test -test.v | tee out
has out '--- PASS: TestLimitStopsWhatALargerOneLetsThrough/memory'
has out '--- PASS: TestLimitStopsWhatALargerOneLetsThrough/pids'
has out '--- PASS: TestCPULimitThrottlesAndIsCounted'
if [ "$UID" = 0 ]; then
	has out '--- PASS: TestDiskRatesHoldOutsideTheWorkspace'
fi
