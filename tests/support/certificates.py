"""Certificates for the TLS servers that tests run."""

import ssl

import trustme


def make_tls_context(file, *names):
    """A server's context for `names`, signed by a new CA whose certificate goes to `file`."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(file)
    authority.issue_cert(*names).configure_cert(context)
    return context
