"""SmolLM3 writes Hermes's calls. Its template takes tools as `xml_tools`, and writes no calls."""

from kvrelay.frontend.text.formats import hermes
from kvrelay.frontend.text.formats.base import TemplateInput, TemplateSample
from kvrelay.frontend.text.formats.retelling import spell_calls


class SmolLm3(hermes.Hermes):
    def recognises(self, template: TemplateSample) -> bool:
        return "xml_tools" in template.source

    def retell(self, given: TemplateInput) -> None:
        spell_calls(given.messages, hermes.spell)
        if given.tools:
            given.variables["xml_tools"] = [tool["function"] for tool in given.tools]
