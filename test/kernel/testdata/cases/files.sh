# Rules, git, an edit from the host, and undo.
git init -q .
git config user.name Test
git config user.email test@example.com
mkdir src
echo one >src/a
echo key >.env
echo .env >.gitignore
git add -A
git commit -qm first
echo untracked >notes
cp -a . ../before

belay run -- bash -eux -c '
	if cat .env; then exit 1; fi
	echo two >>src/a
	git commit -qam second
	mv src lib
	ln -s lib/a link
	: >notes
	git clean -fdq'
test ! -e notes
belay diff >../patch
has ../patch -untracked
belay undo
diff -r -x .git . ../before
[ "$(git log --format=%s)" = first ]
git fsck

belay run -q -- sh -c 'cat notes; touch ready; until grep -q edited notes; do sleep 0.2; done' &
until [ -e ready ]; do sleep 0.2; done
echo edited >notes
wait $!
