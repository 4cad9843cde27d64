"""Downloading catalog corpora from a loopback server that mimics the publishers' archive layouts."""

import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from parity_tests.pipeline.corpus_fixtures import (
    JA_LINES,
    PAIRS,
    SWAPPED_PAIRS,
    ZH_LINES,
    build_tar,
    build_zip,
    run_corpus,
    to_tsv,
)
from torch_impl.corpus import download

MOSES_ARCHIVE = build_zip(
    {"README": "x", "LICENSE": "x", "C.ja-zh.ja": JA_LINES, "C.ja-zh.zh": ZH_LINES, "C.ja-zh.xml": "<x/>"}
)
JPARACRAWL_ARCHIVE = build_tar(
    {"zh-ja/LICENSE": "x", "zh-ja/zh-ja.bicleaner05.txt": to_tsv(("a.example", 0.5, *pair) for pair in SWAPPED_PAIRS)}
)
JPARACRAWL_LARGE_ARCHIVE = build_tar(
    {
        "zh-ja/other.txt": "はい\t是\n",
        "zh-ja/zh-ja.crowdsourcing_b05l07.txt": to_tsv(
            ("a.example", "b.example", 0.5, *pair) for pair in SWAPPED_PAIRS
        ),
    }
)
ARCHIVES = {
    "/icl/lirg/jparacrawl/release/2.0/bitext/zh-ja.tar.gz": JPARACRAWL_ARCHIVE,
    "/icl/lirg/jparacrawl/release/zh/2.0/bitext/zh-ja.tar.gz": JPARACRAWL_LARGE_ARCHIVE,
    "/OPUS-WikiMatrix/v1/moses/ja-zh.txt.zip": MOSES_ARCHIVE,
    "/OPUS-Demo/v2026-01-01/moses/ja-zh.txt.zip": MOSES_ARCHIVE,
}
# Each function maps the archive to the response body and its Content-Length.
TRANSFER_ERRORS = {
    "connection lost": lambda body: (body[:100], len(body)),
    "truncated with a matching length": lambda body: (body[:-6], len(body) - 6),
    "corrupt": lambda body: (flip_one_bit(body), len(body)),
    "login page": lambda body: (b"<html>Sign in</html>", 20),
}


def flip_one_bit(body):
    offset = body.index(b"C.ja-zh.ja") + 40 if body.startswith(b"PK") else len(body) - 6
    return body[:offset] + bytes([body[offset] ^ 1]) + body[offset + 1 :]


class ArchiveRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        if self.path not in ARCHIVES:
            return self.send_error(404)
        if self.server.error_statuses:
            return self.send_error(self.server.error_statuses.pop())
        body = ARCHIVES[self.path]
        length = len(body)
        if self.server.transfer_errors:
            inject_error = self.server.transfer_errors.pop()
            body, length = inject_error(body)
        self.send_response(200)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), ArchiveRequestHandler) as server:
        server.request_count = 0
        server.transfer_errors = []
        server.error_statuses = []
        catalog = download.load_catalog()
        for entry in catalog.values():
            entry["url"] = re.sub("^https?://[^/]+", f"http://127.0.0.1:{server.server_port}", entry["url"])
        monkeypatch.setattr(download, "load_catalog", lambda: catalog)
        monkeypatch.setattr(download, "RETRY_DELAYS", (0, 0, 0))
        monkeypatch.setenv("TWINFORMER_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "license_text"),
    [
        ("jparacrawl", "research only"),
        ("jparacrawl-large", "research only"),
        ("wikimatrix", "CC BY-SA"),
        ("opus:Demo/v2026-01-01", "terms of its own"),
    ],
)
def test_corpus_is_downloaded_once_and_its_license_is_always_printed(server, name, license_text):
    first_result = run_corpus(name)
    second_result = run_corpus(name, "--langs", "zh", "ja")
    assert (first_result.out, second_result.out) == (to_tsv(PAIRS), to_tsv(SWAPPED_PAIRS))
    assert license_text in first_result.err and license_text in second_result.err and "100%" in first_result.err
    assert server.request_count == 1


def test_urls_with_the_same_file_name_are_cached_separately(server):
    assert run_corpus("jparacrawl", "jparacrawl-large").out == to_tsv(PAIRS)
    assert server.request_count == 2


@pytest.mark.parametrize("name", ["jparacrawl", "wikimatrix"])
@pytest.mark.parametrize("error_name", TRANSFER_ERRORS)
def test_failed_transfer_is_retried_and_never_cached(server, tmp_path, name, error_name):
    server.transfer_errors = [TRANSFER_ERRORS[error_name]] * 4
    status, stdout, stderr = run_corpus(name)
    assert (status, stdout) == (2, "") and "could not download" in stderr
    assert list((tmp_path / "cache").iterdir()) == []
    assert run_corpus(name).out == to_tsv(PAIRS)
    assert server.request_count == 5


@pytest.mark.parametrize("status", [408, 429, 503])
def test_transient_http_error_is_retried(server, status):
    server.error_statuses = [status] * 2
    assert run_corpus("jparacrawl").out == to_tsv(PAIRS)
    assert server.request_count == 3


def test_http_404_is_not_retried(server):
    status, _, stderr = run_corpus("opus:Missing/v1")
    assert status == 2 and "404" in stderr
    assert server.request_count == 1


@pytest.mark.parametrize(
    ("arguments", "cause"), [("jparacrawl --langs en zh", "holds ja and zh"), ("opus:Demo", "opus:NAME/VERSION")]
)
def test_invalid_arguments_send_no_request(server, arguments, cause):
    status, _, stderr = run_corpus(*arguments.split())
    assert status == 2 and cause in stderr
    assert server.request_count == 0


def test_local_file_shadows_a_catalog_name_but_a_directory_does_not(server, tmp_path):
    (tmp_path / "jparacrawl").write_bytes(to_tsv(PAIRS[:2]).encode())
    (tmp_path / "wikimatrix").mkdir()
    assert run_corpus("jparacrawl").out == to_tsv(PAIRS[:2])
    assert run_corpus("wikimatrix").out == to_tsv(PAIRS)
    assert server.request_count == 1
