# The profile parses, and attaches to belay at an awkward path. This parser is older than the userns rule.
[ "$UID" = 0 ] || exit 0
belay="$HOME/a b[1]{x,y}*\"é/belay"
install -D /opt/bin/belay "$belay"
"$belay" doctor --apparmor-profile | grep -v -e '^abi ' -e '^  userns,$' >profile
apparmor_parser -r -K profile
"$belay" run -q -- cat /proc/self/attr/current >out
has out 'belay (unconfined)'
apparmor_parser -R -K profile

belay doctor --apparmor-profile | grep -v -e '^abi ' -e '^  userns,$' | apparmor_parser -Q -K
