belay doctor | tee out
has out 'cgroup v2'
belay verify
belay verify --isolation partial
belay verify --isolation minimal
