"""One prompt's share of a reply. Outputs are cumulative, and a choice holds what is new in one."""

from collections import deque
from dataclasses import replace

from batchline.llm import RequestOutput
from batchline.serving.errors import ApiError, JsonObject
from batchline.serving.logprobs import Scored, logprobs_table
from batchline.serving.requests import Completion
from batchline.text.detokenizer import Detokenizer, Placed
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
        # The role goes with the first token, so that clients time a real one.
        message: JsonObject = {} if self.sent else {"role": "assistant"}
        message["content"] = new_text
        if reasoning := output.reasoning[len(self.sent.reasoning) if self.sent else 0 :]:
            message["reasoning"] = reasoning
        return {self._field: message}


class CompletionChoice(Choice):
    def __init__(self, index: int, body: Completion, tokenizer: Tokenizer) -> None:
        super().__init__(index)
        self._body = body
        self._tokenizer = tokenizer
        self._echo = ""
        self._detokenizer: Detokenizer | None = None
        self._unsent: deque[Scored] = deque()

    def advance(self, output: RequestOutput) -> JsonObject:
        if self._body.only_echoes and output.token_ids:
            output = replace(output, token_ids=[], text="", logprobs=[], finish_reason="length")
        return super().advance(output)

    def _content(self, output: RequestOutput, new_text: str) -> JsonObject:
        rows = []
        if self._body.echo and not self.sent:
            self._echo, placed = self._read_prompt()
            new_text = self._echo + new_text
            # An aborted request may have scored only some.
            rows = list(map(Scored, placed, output.prompt_logprobs or ()))
        if self._body.logprobs is None:
            return {"text": new_text}
        length = len(self._echo) + len(output.text)
        self._unsent += self._new_rows(output)
        # A token waits for its text, which a stop string may yet take away.
        while self._unsent and (output.finish_reason or self._unsent[0].placed.offset < length):
            rows.append(self._unsent.popleft())
        table = logprobs_table(rows, self._tokenizer.vocabulary, text_length=length)
        return {"text": new_text, "logprobs": table}

    def _read_prompt(self) -> tuple[str, list[Placed]]:
        prompt = self._body.prompts[self._index]
        if isinstance(prompt, str):
            return prompt, self._tokenizer.place_tokens(prompt)
        detokenizer = Detokenizer(self._tokenizer.vocabulary)
        placed = [detokenizer.add(token, spell_special=True) for token in prompt]
        return "".join(each.completed for each in placed) + detokenizer.release(), placed

    def _new_rows(self, output: RequestOutput) -> list[Scored]:
        assert output.logprobs is not None
        if self._detokenizer is None:
            self._detokenizer = Detokenizer(self._tokenizer.vocabulary, output.prompt_token_ids)
            self._detokenizer.length = len(self._echo)
        seen = len(self.sent.token_ids) if self.sent else 0
        placed = map(self._detokenizer.add, output.token_ids[seen:])
        return list(map(Scored, placed, output.logprobs[seen:]))
