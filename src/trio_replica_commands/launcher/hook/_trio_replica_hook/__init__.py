"""The parts of `../sitecustomize.py`. A child's Python imports this as a top-level package.

`evidence` tells the launcher of the process's errors, stacks and collectives. Three more are
for `--warm`:

- `imports` has the list of modules that may be imported early. In a running child, it notes which
  of them the job imports, and what the script had changed by then.
- `standby` is the next attempt's child, which imports those modules and waits for its turn.
- `early` knows what each of those imports depended on, and so whether it equals a cold one.

`store` is no part of the hook, but a script that also runs under the children's Python.
"""
