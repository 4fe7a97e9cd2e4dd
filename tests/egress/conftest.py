import datetime
import ssl
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.egress.mocks import Net


@pytest.fixture
async def net(nursery, caplog):
    made = Net(nursery)
    yield made
    nursery.cancel_scope.cancel()
    for each in made.sockets:
        each.close()
    # The proxy survives its own bugs by logging them.
    assert not caplog.get_records("call")


@pytest.fixture(scope="session")
def ca(tmp_path_factory):
    """A private CA's `file`, and a `server` context for api.test and proxy.test."""
    folder, now = tmp_path_factory.mktemp("ca"), datetime.datetime.now(datetime.UTC)
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer, pem = x509.Name.from_rfc4514_string("CN=test CA"), serialization.Encoding.PEM

    def certificate(subject, holder, extension):
        day = datetime.timedelta(days=1)
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(
            issuer, subject, holder.public_key(), serial, now - day, now + day
        )
        return (
            builder.add_extension(extension, False).sign(ca_key, hashes.SHA256()).public_bytes(pem)
        )

    names = x509.SubjectAlternativeName([x509.DNSName("api.test"), x509.DNSName("proxy.test")])
    (folder / "ca.pem").write_bytes(certificate(issuer, ca_key, x509.BasicConstraints(True, None)))
    (folder / "server.pem").write_bytes(
        certificate(x509.Name.from_rfc4514_string("CN=server"), key, names)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(folder / "server.pem")
    return SimpleNamespace(file=str(folder / "ca.pem"), server=server)
