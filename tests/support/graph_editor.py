"""Drives ComfyUI's graph editor."""

PACK = "ComfyUI-Qwen-Fast"

# ComfyUI builds the text encoder at full size only, so seeded conditioning takes its place.
SHRINK = """side => {
    for (const text of app.graph.findNodesByType("CLIPTextEncode")) {
        const seeded = LiteGraph.createNode("SeededConditioning");
        app.graph.add(seeded);
        seeded.pos = text.pos;
        const link = app.graph.links.get(text.outputs[0].links[0]);
        seeded.connect(0, app.graph.getNodeById(link.target_id), link.target_slot);
        app.graph.remove(text);
    }
    app.graph.remove(app.graph.findNodesByType("CLIPLoader")[0]);
    const [width, height] = app.graph.findNodesByType("EmptySD3LatentImage")[0].widgets;
    width.value = height.value = side;
}"""

LOOK_AT = """type => {
    const [x, y] = app.graph.findNodesByType(type)[0].pos;
    app.canvas.ds.scale = 1;
    app.canvas.ds.offset = [560 - x, 190 - y];
    app.canvas.setDirty(true, true);
}"""

WATCH = """() => {
    Object.assign(window, { ending: null, sampling: false, done: false });
    if ("fetching" in window) return;
    window.fetching = 0;
    const on = (type, listener) => app.api.addEventListener(type, listener);
    for (const name of ["success", "error", "interrupted"]) on(`execution_${name}`, () => { window.ending = name });
    on("progress", () => { window.sampling = true });
    on("executing", ({ detail }) => { window.done ||= detail === null });
    const { fetchApi, queuePrompt } = app.api;
    app.api.queuePrompt = function (...args) {  // a short prompt may end before the reply that gives its id
        window.fetching++;
        return queuePrompt.apply(this, args).finally(() => window.fetching--);
    };
    app.api.fetchApi = async function (route, ...rest) {
        if (!route.startsWith("/qwen_fast/")) return fetchApi.call(this, route, ...rest);
        window.fetching++;
        const answer = await (await fetchApi.call(this, route, ...rest)).json();
        setTimeout(() => window.fetching--);
        return { json: async () => answer };
    };
}"""

SIDE_PANEL = "document.querySelector('#vue-app').__vue_app__.config.globalProperties.$pinia._s.get('rightSidePanel')"


class Editor:
    def __init__(self, page, url):
        self.page = page
        self._errors = []
        page.set_default_timeout(90_000)
        page.on("console", self._on_console)
        page.on("pageerror", lambda error: self._errors.append(f"{error.message} {error.stack}"))
        page.route(lambda address: not address.startswith(url), lambda route: route.abort())
        page.goto(url)
        page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")

    @property
    def pack_errors(self):
        return [error for error in self._errors if any(name in error for name in (PACK, "QwenFast", "qwen_fast"))]

    def open_template(self, name):
        self.page.evaluate("() => { app.extensionManager.command.execute('Comfy.BrowseTemplates') }")
        self.page.get_by_role("dialog").get_by_text(PACK, exact=True).first.click()
        self.page.get_by_test_id(f"template-workflow-{name}").click()
        self.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename == name", arg=name)

    def load(self, workflow):
        self.page.evaluate("async workflow => { await app.loadGraphData(workflow) }", workflow)

    def export(self):
        """The workflow as it would be saved, and its API prompt."""
        exported = self.page.evaluate("async () => JSON.parse(JSON.stringify(await app.graphToPrompt()))")
        return exported["workflow"], exported["output"]

    def shrink(self, side=32):
        self.page.evaluate(SHRINK, side)

    def look_at(self, node_type):
        self.page.evaluate(LOOK_AT, node_type)

    def set_widget(self, node_type, name, value):
        script = """([type, name, value]) => {
            app.graph.findNodesByType(type)[0].widgets.find(widget => widget.name == name).value = value;
        }"""
        self.page.evaluate(script, [node_type, name, value])

    def set_setting(self, name, value):
        self.page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])

    def run(self):
        """Clicks Run, and returns how the prompt ended."""
        self._queue()
        return self.wait()

    def start(self):
        """Clicks Run, and returns once a sampler has taken a step."""
        self._queue()
        self.page.wait_for_function("window.sampling")

    def wait(self):
        """Until the prompt has ended, and the editor has drawn its reports."""
        self.page.wait_for_function("window.done && window.fetching == 0")
        return self.page.evaluate("window.ending")

    def report(self, node_type, report):
        """Has the server answer with this report, for a case that a test cannot bring about."""
        node = self.page.evaluate("type => String(app.graph.findNodesByType(type)[0].id)", node_type)
        answer = {"nodes": {node: {"type": node_type, "report": report}}, "switch": []}
        self.page.route("**/qwen_fast/reports*", lambda route: route.fulfill(json=answer), times=1)
        self.page.evaluate("app.api.dispatchCustomEvent('executing', null)")
        self.wait()

    def reload(self):
        """The frontend saves a draft of the workflow a while after a change."""
        self.page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()")
        self.page.wait_for_function("Object.values(localStorage).some(draft => draft.includes(app.rootGraph.id))")
        self.page.reload()
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow && app.graph.nodes.length")

    def notice(self, name):
        return self.page.locator(f".qwen-fast[data-notice={name}]")

    def panel(self, node_type="QwenKernelStatus"):
        return self.page.locator(f".qwen-fast[data-node={node_type}]")

    def read(self, node_type):
        """A panel that is off screen is not in the page."""
        self.look_at(node_type)
        return self.panel(node_type).text_content()

    def command(self, name):
        self.page.evaluate("async name => { await app.extensionManager.command.execute(name) }", name)

    def select(self, node_type):
        self.page.evaluate("type => app.canvas.selectItems(app.graph.findNodesByType(type))", node_type)

    def open_help(self):
        """Of the selected node."""
        self.page.evaluate(f"{SIDE_PANEL}.openPanel('info')")
        return self.page.locator(".markdown-content")

    def close_side_panel(self):
        self.page.evaluate(f"{SIDE_PANEL}.closePanel()")

    def use_renderer(self, vue):
        self.set_setting("Comfy.VueNodes.Enabled", vue)
        self.page.locator(".lg-node .qwen-fast" if vue else ".dom-widget .qwen-fast").first.wait_for(state="attached")

    def _queue(self):
        self.page.evaluate(WATCH)
        self.page.get_by_test_id("queue-button").click()

    def _on_console(self, message):
        if message.type == "error":
            self._errors.append(f"{message.text} {message.location['url']}")
