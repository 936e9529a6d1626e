"""The parts of `../sitecustomize.py`. A child's Python imports this as a top-level package.

`stacks` answers when the launcher asks where the process is. The rest is for `--warm`: `imports`
notes what a child imports, and a `standby` imports that ahead of the next attempt. It does so at a
low `priority` and with its `streams` held back, checks what each package `captures` and that no
`files` have changed, and has a `connection` to the launcher. Once it is the child, it watches for
`surprises`, and keeps PyTorch's `process_group` as a cold child would.
"""
