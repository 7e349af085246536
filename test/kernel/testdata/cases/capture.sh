# A client that ignores the proxy reaches an allowed server by name, and no other. The guest has only loopback.
port=$((8000 + UID))
mkdir ../www
echo hello >../www/index.html
/initrd/busybox httpd -f -p 127.0.0.1:$port -h ../www &
trap 'kill $!' EXIT
until curl -fs http://127.0.0.1:$port/; do sleep 0.2; done
cat >../policy.yaml <<END
network:
  allowed: [{domain: good.test, ports: [$port], private: true}]
  dns: {hosts: {good.test: 127.0.0.1, bad.test: 127.0.0.1}}
END
belay run --policy ../policy.yaml -- bash -eux -c "
	curl -fsS http://good.test:$port/ >proxied
	curl -fsS --noproxy '*' http://good.test:$port/ >captured
	if curl -fsS --noproxy '*' http://bad.test:$port/; then exit 1; fi"
has proxied hello
has captured hello
