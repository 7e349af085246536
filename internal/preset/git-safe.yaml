# Refuses what rewrites or removes history on a remote. Command rules stop mistakes, not a program that speaks
# git's protocol itself: protect the branch on the server too.
commands:
  rules:
    # git takes any unambiguous start of a long option.
    - command: &git [git, git-push, git-send-pack, git-http-push]
      subcommand: &push [push, send-pack, http-push]
      flags: &force [-f, "--for*", --m, "--mi*"]
      decision: deny
      reason: &shared a force push rewrites shared history
    - {command: *git, subcommand: *push, args: ["+*"], decision: deny, reason: *shared}
    - {command: git, subcommand: subtree, args: [push, "+*"], decision: deny, reason: *shared}

    # Settings that turn a plain push into a forced one. git reads their names in any case.
    - {command: git, args: ["[rR]*.{[pP][uU][sS][hH]=+*,[mM][iI][rR][rR][oO][rR],[mM][iI][rR][rR][oO][rR]=*}", push], decision: deny, reason: *shared}
    - {command: git, args: [config, "[rR]*.[pP][uU][sS][hH]", "+*"], decision: deny, reason: *shared}
    - {command: git, args: [config, "[rR]*.[mM][iI][rR][rR][oO][rR]", "{[tTyY1-9]*,[oO][nN]}"], decision: deny, reason: *shared}
    - {command: git, args: [remote, add], flags: ["--mi*"], decision: deny, reason: *shared}

    - command: *git
      subcommand: push
      flags: &delete [-d, "--de*", "--pru*"]
      decision: deny
      reason: &gone deleting a remote branch loses its history, as a force push does
    - {command: *git, subcommand: push, args: [":?*"], decision: deny, reason: *gone}

tests:
  - {run: git push, expect: allow}
  - {run: git push -u origin main, expect: allow}
  - {run: "git push --follow-tags --dry-run origin HEAD:main", expect: allow}
  - {run: git commit -m "never push --force", expect: allow}
  - {run: git stash push --message wip, expect: allow}
  - {run: "git stash push -- . ':!belay.yaml'", expect: allow}
  - {run: git branch -d push, expect: allow}
  - {run: git checkout -f push, expect: allow}
  - {run: "git fetch --force origin +main:main", expect: allow}
  - {run: git push --force, expect: deny}
  - {run: git push origin main -f, expect: deny}
  - {run: git push -uf origin main, expect: deny}
  - {run: git push --force-with-lease, expect: deny}
  - {run: "git push --force-with-lease=main:abc123 origin", expect: deny}
  - {run: git push --force-w, expect: deny}
  - {run: git push --mirror, expect: deny}
  - {run: git push --mir, expect: deny}
  - {run: git push origin +main, expect: deny}
  - {run: "git push origin -- '+refs/heads/*:refs/heads/*'", expect: deny}
  - {run: git -C stash push -f, expect: deny}
  - {run: git subtree push --prefix lib origin +main, expect: deny}
  - {run: git -C sub push -f, expect: deny}
  - {run: "git -c remote.origin.push=+HEAD:refs/heads/main push", expect: deny}
  - {run: git -c remote.origin.mirror=true push, expect: deny}
  - {run: git config remote.origin.push +HEAD, expect: deny}
  - {run: git -c remote.origin.PUSH=+HEAD push, expect: deny}
  - {run: git config Remote.origin.Mirror TRUE, expect: deny}
  - {run: git config remote.origin.mirror false, expect: allow}
  - {run: git remote add --mirror=push backup ../backup, expect: deny}
  - {run: git send-pack --force ../backup main, expect: deny}
  - {run: /usr/lib/git-core/git-push -f, expect: deny}
  - {run: /usr/lib/git-core/git-push origin +main, expect: deny}
  - {run: git push --delete origin main, expect: deny}
  - {run: "git push origin :main", expect: deny}
