from pydantic import JsonValue

JsonObject = dict[str, JsonValue]


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> JsonObject:
        """In OpenAI's shape."""
        error: JsonObject = {
            "message": str(self),
            "type": self._kind(),
            "param": self.param,
            "code": self.code,
        }
        return {"error": error}

    def _kind(self) -> str:
        if self.status >= 500:
            return "server_error"
        return "rate_limit_error" if self.status == 429 else "invalid_request_error"
