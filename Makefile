# The binary is static. Only the race detector needs cgo.
export CGO_ENABLED := 0
export BELAY := $(CURDIR)/bin/belay

LINT := .tools/golangci-lint-v2.15.0/golangci-lint
TEST := go test -trimpath -count=1
ROOTLESS := -exec $(CURDIR)/scripts/rootless
BENCHES ?= $(filter-out internal,$(notdir $(wildcard bench/*)))
SOAK ?= 10m
FUZZ ?= 2m

.PHONY: build demo install dist test test-all race soak fuzz lint vulncheck bench

build: ## build bin/belay
	go build -trimpath -o $(BELAY) ./cmd/belay

demo: build ## show belay at work in a scratch repository
	@scripts/demo $(BELAY)

install: ## install under ~/.local, or /usr/local for root; PREFIX and DESTDIR move it
	packaging/install

dist: ## archives, .deb and .rpm in dist/
	packaging/dist

test: ## the quick tests; root runs them as an ordinary user too
	$(TEST) -timeout 20m ./...
	[ "$$(id -u)" != 0 ] || $(TEST) -timeout 20m $(ROOTLESS) ./...

test-all: ## also real agents, stress and crash tests, Debian's kernel under QEMU and arm64
	test/kernel/fetch
	packaging/test-arm64
	BELAY_TEST_LONG=1 $(TEST) -timeout 40m ./...

race: ## the quick tests under the race detector
	scripts/race $(TEST) -race -timeout 30m ./...

soak: ## ten sandboxes under load and faults, for SOAK
	BELAY_SOAK=$(SOAK) $(TEST) -timeout 0 -v ./test/soak

fuzz: ## run each fuzz test for FUZZ
	scripts/fuzz $(FUZZ)

lint: $(LINT)
	go vet -trimpath ./...
	GOFLAGS=-trimpath $(LINT) run

$(LINT):
	GOBIN=$(CURDIR)/$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(subst .tools/golangci-lint-,,$(@D))

vulncheck: ## known vulnerabilities; VULNDB=file:///DIR reads a local copy of the database
	go run golang.org/x/vuln/cmd/govulncheck@v1.11.0 $(if $(VULNDB),-db $(VULNDB)) ./...

bench: build ## print the tables of docs/performance.md; BENCHES=start picks one
	@for name in $(BENCHES); do go run -trimpath ./bench/$$name || exit; done
