"""The network of a child in an empty namespace, for programs that know of no proxy.

Nothing leaves the namespace by itself. plugsup owns it, and holds sockets in it (sockets.py).

A name is looked up in plugsup's name server (egress/name_server.py). A connection to any address is
then routed to the namespace's own loopback device, where Linux is kept from answering its SYN
(routes.py). plugsup reads the SYN from a raw socket, and asks the dialer for that address and port
(direct.py). If the dialer fails, the child is sent a reset. Otherwise plugsup makes a socket that
is connected to the child's from the start, and sends the SYN-ACK (segments.py). From then on it is
an ordinary connection, whose bytes are relayed.

So no port has a listener. A range of ports costs no more than one, every port stays free for the
child's own servers, and the child's `connect` succeeds only if the real one has.
"""
