package undo

import (
	"bytes"
	"cmp"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/belay-sandbox/belay/internal/gitdir"
	"github.com/belay-sandbox/belay/internal/text"
)

// isObject reports whether p is part of a repository's store of objects.
func (r *rootPlan) isObject(p string) bool {
	_, rest, _ := gitdir.Split(p, r.isGit)
	return (strings.HasPrefix(rest, "objects/") || strings.HasPrefix(rest, "lfs/objects/") || rest == "shallow") && !strings.HasSuffix(rest, ".lock")
}

// spareGit changes the plan so that it leaves each repository sound, whatever has happened to it since.
func (r *rootPlan) spareGit() {
	r.spareIndexes()
	repos := map[string][]*item{}
	for _, it := range r.items {
		if dir, _, ok := gitdir.Split(cmp.Or(it.to, it.from)+"/", r.isGit); ok {
			repos[dir] = append(repos[dir], it)
		}
	}
	if len(repos) == 0 {
		return
	}
	gone := r.leaving()
	for dir, items := range repos {
		created, replaced, used := false, false, !gone[dir]
		for _, it := range items {
			created = created || it.from == dir && it.to == ""
			replaced = replaced || it.to == dir && it.arrives()
			used = used || it.conflict != ""
		}
		switch {
		case created && !used: // a repository that nobody has worked in since goes whole
		case created && !replaced:
			r.warnings = append(r.warnings, text.Safe(dir)+" stays as it is: the repository has been used since it was made")
			for _, it := range items {
				it.drop()
			}
		default:
			r.spareObjects(items)
			r.spareDangling(dir, items)
		}
	}
}

// spareIndexes leaves alone an index that the selection only refreshed, unless restoring it is harmless.
func (r *rootPlan) spareIndexes() {
	r.pairs(func(remove, restore *item) {
		if remove.after.Staged == 0 || restore.content == nil {
			return
		}
		if old, err := restore.content.bytes(); err == nil && gitdir.Staged(bytes.NewReader(old)) == remove.after.Staged {
			if remove.quiet, restore.quiet = true, true; remove.conflict != "" || restore.dropped {
				remove.drop()
				restore.drop()
			}
		}
	})
}

// spareObjects keeps every object. git stores nothing twice, so a later commit may depend on any of them.
func (r *rootPlan) spareObjects(items []*item) {
	for _, it := range items {
		switch p := cmp.Or(it.to, it.from); {
		case !r.isObject(p):
		case it.to == "":
			// quiet lets makeWay replace it with the original, if there was one.
			it.quiet = it.conflict == "" && path.Base(p) != "shallow"
			it.drop()
		case it.conflict != "" && !it.dropped:
			it.drop()
		case it.from == it.to && it.content == nil && it.want != nil && it.want.Mode == it.now.Mode:
			it.drop() // git renews an object's time to keep gc from it
		}
	}
}

// spareDangling does not bring back a ref, reflog or index whose objects `git gc` has pruned since.
func (r *rootPlan) spareDangling(dir string, items []*item) {
	var store *gitdir.Objects
	for _, it := range items {
		_, rest, _ := gitdir.Split(it.to, r.isGit)
		if it.dropped || it.content == nil || !gitdir.NamesObjects(rest) {
			continue
		}
		if store == nil {
			store = r.objects(dir, items)
		}
		data, err := it.content.bytes()
		if err != nil || store.HasAll(rest, data) {
			continue
		}
		r.warnings = append(r.warnings, text.Safe(it.to)+" stays as it is: its earlier version needs objects that git has pruned since")
		for _, other := range items {
			if other.from == it.to || other.to == it.to {
				other.drop()
			}
		}
	}
}

// objects returns the objects that a repository will have once the items are carried out.
func (r *rootPlan) objects(dir string, items []*item) *gitdir.Objects {
	root := path.Join(dir, "objects")
	files := map[string]opener{}
	packs, _ := r.live.names(root + "/pack")
	for _, name := range packs {
		files["pack/"+name] = r.live.opener(root + "/pack/" + name)
	}
	for _, it := range items {
		if (it.to == dir || it.to == root) && it.from != "" && it.moves {
			return gitdir.Unknown()
		}
		if rest, ok := strings.CutPrefix(it.to, root+"/"); ok && !it.dropped {
			if files[rest] = r.live.opener(it.from); it.content != nil {
				files[rest] = it.content.openBase
			}
		}
	}
	// A folder above the repository may be about to move, and then nothing can be told.
	if s, _ := r.live.stat(root); s.Mode == 0 && len(files) == 0 {
		return gitdir.Unknown()
	}
	return gitdir.NewObjects(slices.Collect(maps.Keys(files)),
		func(name string) bool {
			s, _ := r.live.stat(root + "/" + name)
			return files[name] != nil || s.Mode != 0
		},
		func(name string) ([]byte, error) {
			f, err := files[name]()
			if err != nil {
				return nil, err
			}
			defer f.Close()
			return io.ReadAll(f)
		})
}
