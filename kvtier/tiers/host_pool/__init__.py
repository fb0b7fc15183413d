"""The host tier as one pool of RAM for all the processes of a node, with no daemon.

The pool is one file on tmpfs or hugetlbfs. From the bottom up, `tables` has its layout, `file` makes and maps it,
`seat` is one process's place in it, `heap` hands out its pages, and `entries` is its index. Each process keeps a copy
of that index in a `BlockIndex`, so the pool is an ordinary tier in memory to the engine. That copy has three layers:
`replica` follows the other processes, `holds` keeps the blocks that this one uses, and `index` makes room.

- A get takes no lock. Only the making of room does, and whoever finds that lock taken tries again later.
- No page is reused while a process that is alive, or a drive on behalf of a dead one, may read or write it.
- Each change is one store to memory, or can be worked out again from the entries. So a kill leaves nothing half done.
"""
