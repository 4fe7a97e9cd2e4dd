"""Supervised servers: starting them, restarting them, and delivering requests to them.

Three objects, from the longest-lived to the shortest:

    ServerPool   one server that a plugin declares; it lasts until a reload replaces it
    Child        one supervised slot of the pool, for all callers or for a workspace or session
    Instance     one process of a child, or one connection to a remote server

A pool is described by a `ServerSpec`, reports through a `ServerReporter`, keeps its lists in a
`ServerListing`, and gets processes from a `ServerStarter`. `deliver` takes a request to the
right child. An extension is supervised in the same way, by a subclass of the pool.
"""
