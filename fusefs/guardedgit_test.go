package fusefs

import (
	"testing"

	"github.com/belay-sandbox/belay/internal/testenv"
)

func TestGuardsLetOrdinaryGitThrough(t *testing.T) {
	testenv.Need(t, "git")
	m := mountFolder(t, setup{Root: testenv.Isolate(t)})
	m.reload("filesystem: {mount_at: " + m.dir + "}") // git writes absolute paths into .git files
	equal(t, "core.symlinks", m.sh(`git() { command git -c protocol.file.allow=always "$@" >&3 2>&3 || { cat .log; false; }; }
		exec 3> .log
		git init -b main; git config user.name A; git config user.email a@example.test; echo 1 > f; git add f; git commit -m 1
		git init --bare -b main remote.git; git remote add origin "$PWD/remote.git"; git push -u origin main
		git clone remote.git clone; git -C clone worktree add ../beside; git -C clone worktree remove ../beside
		mv clone moved; git -C moved sparse-checkout set a; rm -r moved
		git submodule add "$PWD/remote.git" lib; git commit -m 2; git mv lib lib2; git commit -m 3
		git clone remote.git absorbed; git submodule add "$PWD/remote.git" absorbed; git submodule absorbgitdirs; git commit -m 4
		git submodule deinit -f lib2; git submodule update --init
		git worktree add -b side side; git worktree move side side2; git -C side2 submodule update --init; git worktree remove -f side2
		GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -i HEAD~; git rebase --continue
		git branch -m main trunk; git remote rename origin up; git gc; git init
		command git config core.symlinks || echo unset`), "unset\n")
}
