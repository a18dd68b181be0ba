"""As much of S3 as a run folder needs, on the loopback address, with the objects in a dictionary."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _serve(self):
        objects, url = self.server.objects, urlsplit(self.path)
        key, query = unquote(url.path).removeprefix("/bucket").lstrip("/"), parse_qs(url.query)
        body, status = b"", 200
        if self.command == "PUT":
            objects[key] = self.rfile.read(int(self.headers["Content-Length"]))
        elif self.command == "DELETE":
            objects.pop(key, None)
        elif not key:
            prefix = query.get("prefix", [""])[0]
            found = [
                f"<Contents><Key>{escape(name)}</Key><Size>{len(value)}</Size></Contents>"
                for name, value in sorted(objects.items())
                if name.startswith(prefix)
            ]
            body = f"<ListBucketResult><KeyCount>{len(found)}</KeyCount>{''.join(found)}</ListBucketResult>"
            body = body.encode()
        elif key in objects:
            body = objects[key]
        else:
            body, status = b"<Error><Code>NoSuchKey</Code></Error>", 404
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_GET = do_HEAD = do_PUT = do_DELETE = _serve

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving():
    """Yield the objects, and an environment in which s3://bucket is this server and nothing else is asked."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield (
                server.objects,
                {
                    "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
                    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
                    "NO_PROXY": "127.0.0.1",
                    "no_proxy": "127.0.0.1",
                    "AWS_ACCESS_KEY_ID": "test",
                    "AWS_SECRET_ACCESS_KEY": "test",
                    "AWS_DEFAULT_REGION": "us-east-1",
                    "AWS_EC2_METADATA_DISABLED": "true",
                    "AWS_CONFIG_FILE": "/dev/null",
                    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
                    "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
                },
            )
        finally:
            server.shutdown()
