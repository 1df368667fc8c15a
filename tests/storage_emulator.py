"""As much of Cloud Storage's JSON API as gcsfs and TensorStore use, in memory and on loopback."""

import base64
import email
import functools
import hashlib
import itertools
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "lab"


def client_environment(url):
    """Points every client at `url`, and keeps each from looking for credentials elsewhere."""
    here = url.removeprefix("http://")
    return {
        "STORAGE_EMULATOR_HOST": url,
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "TENSORSTORE_GCS_HTTP_URL": url,
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "GOOGLE_APPLICATION_CREDENTIALS": "/no/credentials.json",
        "NO_GCE_CHECK": "true",
        **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], here),
    }


class StorageEmulator(ThreadingHTTPServer):
    request_queue_size = 1_024

    def __init__(self, delay_seconds=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = client_environment(self.url)
        self.delay_seconds, self.requests = delay_seconds, 0
        self.objects = {}
        self.refused = None
        """A pattern of the names that cannot be written or downloaded."""
        self.lock = threading.Lock()
        self._generations = itertools.count(1_000)
        self._uploads = {}

    def handle_error(self, *_):
        """A killed client drops its connections."""

    def put(self, name, content):
        self.objects[name] = content, next(self._generations)

    def answer(self, method, target, headers, body):
        """The status, the content and any headers."""
        url = urlsplit(target)
        query = dict(parse_qsl(url.query))
        if url.path.startswith("/batch/"):
            return self._batch(body)
        found = re.fullmatch(r"(/\w+)?/storage/v1/b/([^/]+)/?(o)?/?(.*)", url.path)
        if not found or found[2] != BUCKET:
            return _error(404)
        name, _, moved = found[4].partition("/moveTo/o/")
        name = unquote(name)
        if found[1] == "/upload":
            return self._upload(query, headers, body)
        if not name:
            return 200, self._list(query) if found[3] else {"name": BUCKET}, {}
        if name not in self.objects:
            return _error(404)
        content, generation = self.objects[name]
        if query.get("ifGenerationMatch", str(generation)) != str(generation):
            return _error(412)
        if query.get("ifGenerationNotMatch") == str(generation):
            return 304, b"", {}
        if moved:
            self.objects[unquote(moved)] = self.objects.pop(name)
            return 200, self._describe(unquote(moved)), {}
        if method == "DELETE":
            del self.objects[name]
            return 204, b"", {}
        if query.get("alt") != "media":
            return 200, self._describe(name), {}
        if self.refused and re.search(self.refused, name):
            return _error(403)
        extra = {"x-goog-generation": generation, "x-goog-stored-content-length": len(content)}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", ""))):
            return 200, content, extra
        first, part = int(span[1]), content[int(span[1]) : int(span[2] or len(content)) + 1]
        extra["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
        return (206, part, extra) if part else _error(416)

    def _upload(self, query, headers, body):
        if query.get("uploadType") == "multipart":
            kind = f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode()
            boundary = b"\n--" + email.message_from_bytes(kind).get_boundary().encode()
            _, about, body, _ = (b"\n" + body.lstrip()).split(boundary)
            query["name"] = json.loads(about[about.index(b"{") :])["name"]
            gap = b"\r\n" if body.startswith(b"\r\n") else b"\n"
            body = body.partition(gap * 2)[2].removesuffix(gap[:-1])
        elif "upload_id" in query:
            query, parts = self._uploads[query["upload_id"]]
            parts.append(body)
            body = b"".join(parts)
            if headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(body) - 1}"}
        elif query.get("uploadType") == "resumable":
            number = str(len(self._uploads))
            self._uploads[number] = query | {"name": json.loads(body)["name"]}, []
            place = f"{self.url}/upload/storage/v1/b/{BUCKET}/o?upload_id={number}"
            return 200, b"", {"Location": place}
        name = query["name"]
        if self.refused and re.search(self.refused, name):
            return _error(403)
        generation = str(self.objects.get(name, (None, 0))[1])
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412)
        self.put(name, body)
        return 200, self._describe(name), {}

    def _batch(self, body):
        parts = []
        for number, (method, target) in enumerate(re.findall(r"(DELETE) (\S+)", body.decode()), 1):
            status = self.answer(method, target, {}, b"")[0]
            heading = f"Content-Type: application/http\r\nContent-ID: <response-{number}>"
            parts.append(f"--part\r\n{heading}\r\n\r\nHTTP/1.1 {status} Done\r\n\r\n\r\n")
        content = "".join([*parts, "--part--\r\n"]).encode()
        return 200, content, {"Content-Type": "multipart/mixed; boundary=part"}

    def _list(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            inner, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and query.get("delimiter"):
                folders.add(f"{prefix}{inner}/")
            else:
                items.append(self._describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def _describe(self, name):
        content, generation = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "md5Hash": _md5(content),
        }


@functools.lru_cache(maxsize=4_096)
def _md5(content):
    return base64.b64encode(hashlib.md5(content).digest()).decode()


def _error(status):
    message = {403: "Forbidden", 404: "Not Found"}.get(status, "Precondition Failed")
    return status, {"error": {"code": status, "message": message}}, {}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return
        time.sleep(self.server.delay_seconds)
        with self.server.lock:
            self.server.requests += 1
            status, content, headers = self.server.answer(
                self.command, self.path, self.headers, body
            )
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass
