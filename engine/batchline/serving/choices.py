"""One prompt's share of a reply. Outputs are cumulative, and a choice holds what is new in one."""

from dataclasses import replace

from batchline.llm import RequestOutput
from batchline.serving.errors import ApiError, JsonObject
from batchline.serving.logprobs import Cursor, Scored, Spelling
from batchline.serving.requests import Completion
from batchline.text.tokenizer import Tokenizer


class Choice:
    def __init__(self, index: int) -> None:
        self._index = index
        self.sent: RequestOutput | None = None

    def advance(self, output: RequestOutput) -> JsonObject:
        if output.finish_reason == "rejected":
            raise ApiError(400, output.error or "rejected")
        reason = output.finish_reason if output.finish_reason in (None, "stop") else "length"
        new_text = output.text[len(self.sent.text) :] if self.sent else output.text
        content = self._content(output, new_text)
        self.sent = output
        return {"index": self._index, "logprobs": None, **content, "finish_reason": reason}

    def _content(self, output: RequestOutput, new_text: str) -> JsonObject:
        raise NotImplementedError


class ChatChoice(Choice):
    def __init__(self, stream: bool) -> None:
        super().__init__(index=0)
        self._field = "delta" if stream else "message"

    def _content(self, output: RequestOutput, new_text: str) -> JsonObject:
        if self.sent:
            return {self._field: {"content": new_text}}
        # The role goes with the first token, so that clients time a real one.
        return {self._field: {"role": "assistant", "content": new_text}}


class CompletionChoice(Choice):
    def __init__(self, index: int, body: Completion, tokenizer: Tokenizer) -> None:
        super().__init__(index)
        self._body = body
        self._tokenizer = tokenizer
        self._echo = ""
        self._spelling = None if body.logprobs is None else Spelling(tokenizer)
        self._cursor: Cursor | None = None

    def advance(self, output: RequestOutput) -> JsonObject:
        if self._body.only_echoes and output.token_ids:
            output = replace(output, token_ids=[], text="", logprobs=[], finish_reason="length")
        return super().advance(output)

    def _content(self, output: RequestOutput, new_text: str) -> JsonObject:
        if self._body.echo and not self.sent:
            prompt = self._body.prompts[self._index]
            self._echo = prompt if isinstance(prompt, str) else self._tokenizer.spell(prompt)
            new_text = self._echo + new_text
        if self._spelling is None:
            return {"text": new_text}
        rows = [] if self.sent else self._prompt_rows(output, self._spelling)
        rows += self._new_rows(output, self._spelling)
        return {"text": new_text, "logprobs": self._spelling.table(rows)}

    def _prompt_rows(self, output: RequestOutput, spelling: Spelling) -> list[Scored]:
        cursor = Cursor(spelling, prompt_text=self._echo)
        # An aborted request may have scored only some.
        scored = zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=False)
        return [
            Scored(token, logprobs, min(cursor.offset_of(token), len(self._echo)))
            for token, logprobs in scored
        ]

    def _new_rows(self, output: RequestOutput, spelling: Spelling) -> list[Scored]:
        assert output.logprobs is not None
        self._cursor = self._cursor or Cursor(spelling, start=len(self._echo))
        seen = len(self.sent.token_ids) if self.sent else 0
        return [
            Scored(token, logprobs, self._cursor.offset_of(token))
            for token, logprobs in zip(output.token_ids[seen:], output.logprobs[seen:], strict=True)
        ]
