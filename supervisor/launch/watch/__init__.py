"""Find out what the sandbox refused a child, for `plugsup why` and after a failed start.

A hidden file looks to a child like any file that isn't there, and programs look for thousands of
those. So the work has two halves:

1. While the child runs, a `Watch` (recorder.py) sees each call that names a path, and notes those
   that will fail for want of the path or of the right to it. It changes no call's outcome. It looks
   only at what the child can see, so that not even its pace tells the child about the host.
2. Afterwards `explain` (causes.py) keeps the misses that would have worked outside the sandbox, and
   ranks them by what the child's error and command name (clues.py). remedies.py finds the narrowest
   grant for each, and sensitive.py marks those that would hand over credentials. This half looks
   at the host, so lookups.py first drops the paths at which even looking would do harm.

The outcome is a hint, and never a reason to grant anything: a hostile child can ask for any path.
"""
