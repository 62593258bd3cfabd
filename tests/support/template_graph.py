"""Follows links through a template saved by ComfyUI's front end: subgraphs, switches, reroutes, bypassed nodes."""

from dataclasses import dataclass

SUBGRAPH_INPUT, SUBGRAPH_OUTPUT = -10, -20
BYPASSED = 4
WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")
# Widgets are saved by position.
WIDGETS = {
    "UNETLoader": ("unet_name", "weight_dtype"),
    "LoraLoaderModelOnly": ("lora_name", "strength_model"),
    "ModelSamplingAuraFlow": ("shift",),
    "CFGNorm": ("strength",),
    "QwenImageDiffsynthControlnet": ("strength",),
    "ControlNetLoader": ("control_net_name",),
    "ControlNetApplyAdvanced": ("strength", "start_percent", "end_percent"),
    "ControlNetInpaintingAliMamaApply": ("strength", "start_percent", "end_percent"),
    "FluxKontextMultiReferenceLatentMethod": ("reference_latents_method",),
    "EmptyQwenImageLayeredLatentImage": ("width", "height", "layers"),
    "KSampler": ("seed", "control_after_generate", "steps", "cfg", "sampler_name", "scheduler", "denoise"),
    "KSamplerSelect": ("sampler_name",),
    "ManualSigmas": ("sigmas",),
    "ComfySwitchNode": ("switch",),
    **dict.fromkeys(("PrimitiveInt", "PrimitiveFloat", "PrimitiveBoolean"), ("value",)),
}


class Graph:
    """With `options_on`, every switch is on and no node is bypassed, which is how templates offer their LoRAs."""

    def __init__(self, data, options_on, definitions=None, instance=None):
        self.data, self.options_on, self.instance = data, options_on, instance
        self.definitions = definitions or {sub["id"]: sub for sub in data.get("definitions", {}).get("subgraphs", [])}
        links = (
            link if isinstance(link, dict) else dict(zip(LINK_FIELDS, link, strict=True)) for link in data["links"]
        )
        self.links = {link["id"]: link for link in links}
        self.nodes = {node["id"]: Node(self, node) for node in data["nodes"]}

    def walk(self):
        for node in self.nodes.values():
            yield from node.inside().walk() if node.type in self.definitions else [node]

    def follow(self, link):
        """The node that feeds a link, a promoted widget's value, or None."""
        if link["origin_id"] == SUBGRAPH_INPUT:
            name = self.data["inputs"][link["origin_slot"]]["name"]
            source = self.instance.source(name)
            return self.instance.promoted(name) if source is None else source
        node = self.nodes[link["origin_id"]]
        if node.bypassed:
            return node.source(next((i["name"] for i in node.data["inputs"] if i["type"] == link["type"]), None))
        if node.type in self.definitions:
            inside, wanted = node.inside(), (SUBGRAPH_OUTPUT, link["origin_slot"])
            return inside.follow(next(x for x in inside.links.values() if (x["target_id"], x["target_slot"]) == wanted))
        if node.type == "Reroute":
            return node.source(node.data["inputs"][0]["name"])
        if node.type == "ComfySwitchNode":
            return node.source("on_true" if self.options_on or node.value("switch") else "on_false")
        return node


@dataclass
class Node:
    graph: Graph
    data: dict

    @property
    def type(self):
        return self.data["type"]

    @property
    def bypassed(self):
        return self.data.get("mode") == BYPASSED and not self.graph.options_on

    def inside(self):
        return Graph(self.graph.definitions[self.type], self.graph.options_on, self.graph.definitions, self)

    def source(self, name):
        link = next((i.get("link") for i in self.data.get("inputs", []) if i["name"] == name), None)
        return self.graph.follow(self.graph.links[link]) if link in self.graph.links else None

    def promoted(self, name):
        """What a subgraph's own widget holds. Without a value here, the inner node's counts."""
        proxies = self.data.get("properties", {}).get("proxyWidgets")
        inputs = self.graph.definitions[self.type]["inputs"]
        names = [proxy[1] for proxy in proxies] if proxies else [i["name"] for i in inputs if i["type"] in WIDGET_TYPES]
        return dict(zip(names, self.data.get("widgets_values") or [], strict=False)).get(name)

    def value(self, name):
        source = self.source(name)
        if isinstance(source, Node):
            return source.value("value")
        return self.data["widgets_values"][WIDGETS[self.type].index(name)] if source is None else source

    def values(self):
        return {name: self.value(name) for name in WIDGETS[self.type]}
