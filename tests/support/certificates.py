import ssl

import trustme


def make_tls_context(file, *names):
    """Make a private CA, with its certificate in `file`, and a server's context for `names`."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(file)
    authority.issue_cert(*names).configure_cert(context)
    return context
