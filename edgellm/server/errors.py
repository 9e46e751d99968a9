"""Errors in OpenAI's form."""

import logging
from typing import Any

from edgellm.errors import EdgellmError, NoRoom, RunFailed, TooLong

Json = dict[str, Any]

_LONGEST_MESSAGE = 2000  # it may quote the request


class Refusal(EdgellmError):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        match error:
            case Refusal():  # a copy, since its traceback holds the request's memory
                return cls(error.status, str(error), error.code)
            case TooLong():
                return cls(400, str(error), "context_length_exceeded")
            case NoRoom():
                return cls(503, str(error), "out_of_memory")
            case MemoryError():
                return cls(503, "The server ran out of memory. Try again shortly.", "out_of_memory")
            case RunFailed():
                logging.getLogger("edgellm").error("A request failed: %r", str(error))
                return cls(500, str(error))
            case EdgellmError():
                return cls(400, str(error))
        logging.getLogger("edgellm").error("A request failed", exc_info=error)
        return cls(500, "The server failed on this request. Its log has the cause.")

    @property
    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        message = str(self)[:_LONGEST_MESSAGE]
        return {"error": {"message": message, "type": kind, "param": None, "code": self.code}}
