"""An HTTP server for AWS's query protocols, which leaves the answers to a function."""

import re
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

from botocore.exceptions import ClientError
from botocore.validate import ParamValidator
from moto.core.parse import PROTOCOL_PARSERS
from moto.core.serialize import get_serializer_class
from moto.core.utils import get_service_model

_model_of = cache(get_service_model)
_ERRORS = {
    "query": "<ErrorResponse>{}<RequestId>1</RequestId></ErrorResponse>",
    "ec2": "<Response><Errors>{}</Errors><RequestID>1</RequestID></Response>",
}


class HangUpError(Exception):
    """Close the connection with no reply."""


def refusal(code, message):
    return ClientError({"Error": {"Code": code, "Message": message}}, "")


def _reply(answer, service, form):
    model = _model_of(service)
    operation = model.operation_model(form["Action"])
    request = PROTOCOL_PARSERS[model.protocol](operation, map_type=dict).parse({"values": form})
    try:
        report = ParamValidator().validate(request, operation.input_shape)
        if report.has_errors():
            raise refusal("ValidationError", report.generate_report())
        result = answer(service, operation.name, request)
    except ClientError as error:
        code, message = (escape(error.response["Error"][key]) for key in ("Code", "Message"))
        details = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        return {"status_code": 400, "body": _ERRORS[model.protocol].format(details)}
    return get_serializer_class(service, model.protocol)(operation).serialize(result)


@contextmanager
def query_server(answer):
    """`answer(service, operation, request)` returns what boto3 would, or raises what it would."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            service = re.search(r"/([^/]+)/aws4_request", self.headers["Authorization"])[1]
            try:
                reply = _reply(answer, service, dict(parse_qsl(body, keep_blank_values=True)))
            except HangUpError:
                return
            content = reply["body"].encode()
            self.send_response(reply["status_code"])
            self.send_header("Content-Type", "text/xml")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
