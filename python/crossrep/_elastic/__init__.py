"""Training that goes on through lost and new members.

| Module | Job |
| --- | --- |
| `job` | The loop and its commits, for every framework |
| `arrays` | `crossrep.Elastic`: the loop for trees of NumPy or JAX arrays |
| `membership` | Joining, re-forming and leaving the group |
| `sharing` | Giving all members of a new epoch the same state |
| `snapshot`, `leaves` | A state as JSON and blocks of bytes |
| `checkpoints` | Snapshots in a folder |
| `sampler` | Dealing out the examples |
| `sigterm` | Putting SIGTERM off until a step has ended |
"""
