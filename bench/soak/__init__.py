"""`make soak`: a real daemon under load and under faults. docs/soak.md has the method.

cast, subject      the plugins and their config; the program that they all run
daemon, agent      the daemon under test; a `plugsup connect` client
schedule, faults   what goes wrong when; how each fault is brought about and seen
member             one child, followed through the daemon's log
ledger, policy     the judges of requests and effects; of restarts and ejections
leaks              the judge of processes, descriptors and memory
run, report        the whole run; its table and JSON
breaks             deliberate faults in the kernel, which the soak must catch

It judges from outside: only `breaks` imports the product.
"""
