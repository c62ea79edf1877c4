import threading
from urllib.parse import unquote

from playwright.sync_api import expect

from endstop import Client, Worker
from endstop.api.new_chats import new_chats
from endstop.models import ModelError
from endstop.records.findings import Citation
from endstop.testing import call
from endstop.testing.scripted import Reasoning
from tests.console.agents import AGENTS, PAUSE, PLANS, picture
from tests.console.looking import HOSTILE, button, check_page, until
from tests.console.site import wait

AS_CUSTOMER = {"Authorization": "Bearer customer-token"}


def say(page, text, *plan):
    PLANS[text] = plan
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def rows(page):
    """The messages that the model has read, with all that came of them."""
    return page.locator(".timeline .rows:not(.live, .outbox) > li")


def unread(page):
    return page.locator(".outbox > li")


def id_of(page):
    return unquote(page.url.partition("?")[0].rpartition("/")[2])


def attach(page, name, kind, data):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach").click()
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})


def test_a_chat_has_files_streams_asks_stops_and_is_taken_up_again(site, page, visit):
    more, never = threading.Event(), threading.Event()
    visit("/chat", token="lead-token")
    messages = page.get_by_role("region", name="Messages")
    say(page, "Hello?")
    expect(page.get_by_text("Choose an agent first.")).to_be_visible()
    page.get_by_role("combobox", name="Agent").select_option("desk")
    attach(page, "call.mp3", "audio/mpeg", b"ID3")
    expect(page.get_by_text("call.mp3 is audio or video")).to_be_visible()
    attach(page, "crack.png", "image/png", picture())
    expect(button(page, "Remove crack.png")).to_be_visible()
    check_page(page)

    question, refund = call("ask_user", question="Which order?"), call("refund", order=9, cents=8000)
    say(page, HOSTILE, ["I see ", more, "the crack.", question], [refund], [f"Refunded. {HOSTILE}"])
    expect(messages.locator(".live")).to_contain_text("I see")
    expect(messages.get_by_role("img", name="crack.png")).to_have_js_property("naturalWidth", 160)
    more.set()
    messages.get_by_label("Your answer").fill("Number 9")
    button(messages, "Answer").click()
    expect(button(messages, "Approve")).to_be_visible()
    check_page(page)
    button(messages, "Approve").click()
    expect(messages).to_contain_text(f"Refunded. {HOSTILE}")

    say(page, "Tell me a story.", ["Once upon", never])
    expect(messages).to_contain_text("Once upon")
    button(page, "Stop").click()
    expect(messages).to_contain_text("Stopped.")
    say(page, "Break.", [ModelError("permanent", "The key is wrong.")])
    expect(messages).to_contain_text("The key is wrong.")
    say(page, "And my bill?", [call("transfer_to_billing")], ["Billing here."])
    expect(messages).to_contain_text("Billing here.")
    expect(button(page, "Stop")).to_be_hidden()

    page.reload()
    story = [HOSTILE, "I see the crack.", "Which order?", "Number 9Answered by acme-lead", "Approved by acme-lead"]
    story += ["Refunded.", "Once upon", "The turn failed", "desk hands over to billing", "Billing here."]
    expect(messages.locator(".rows > li")).to_contain_text(story)
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{HOSTILE[:80]}…")
    expect(page.locator(".chat-state")).to_contain_text("billing")
    say(page, "Thanks.", ["You're welcome."])
    expect(messages).to_contain_text("You're welcome.")
    expect(page.get_by_label("Recent chats").locator("[aria-current]")).to_contain_text("desk")
    check_page(page)
    button(page, "Close…").click()
    button(page, "Close it").click()
    expect(page.get_by_label("Message", exact=True)).to_be_hidden()


def test_drafts_and_unsent_messages_outlive_a_reload_and_arrive_once_and_in_order(site, page, visit):
    page.refusals += ["ERR_", "422"]
    visit("/chat?agent=judge")
    box = page.get_by_label("Message", exact=True)
    box.fill("Is it so?")
    attach(page, "photo.png", "image/png", picture() + bytes(6_000_000))
    expect(button(page, "Remove photo.png")).to_be_visible()
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.get_by_label("Message", exact=True)).to_have_value("Is it so?")
    other.close()
    page.reload()
    expect(box).to_have_value("Is it so?")

    network = page.context.new_cdp_session(page)  # A route would copy the photo to this process at each try.
    network.send("Network.enable", {"maxPostDataSize": 1})
    network.send("Network.setBlockedURLs", {"urls": ["*/messages"]})
    PLANS["Is it so?"] = [[call("submit_output", reply="It is **so**.")]]
    box.press("Enter")
    expect(unread(page)).to_contain_text(["Not sent yet"])
    say(page, "Really?", [call("submit_output", reply="Really.")])
    expect(box).to_have_value("")
    box.fill("A draft")
    page.reload()
    expect(unread(page)).to_contain_text(["photo.png", "Really?"])
    expect(page.get_by_label("Recent chats").locator("[aria-current]")).to_contain_text("Is it so?")

    network.send("Network.setBlockedURLs", {"urls": []})
    expect(rows(page)).to_contain_text(["Is it so?", "It is so.", "Really?", "Really."])
    expect(rows(page)).to_have_count(4)
    expect(page.get_by_role("img", name="photo.png")).to_have_js_property("naturalWidth", 160)
    expect(box).to_have_value("A draft")

    page.route("**/messages", lambda route: (route.fetch(), route.abort()), times=1)  # Its answer is lost.
    with page.expect_response("**/messages"):
        say(page, "Sure?", [call("submit_output", reply="Quite.")])
    expect(rows(page).last).to_contain_text("Quite.")
    expect(page.get_by_text("Sure?")).to_have_count(1)
    assert len(site.events(id_of(page), "message_received")) == 3

    box.fill("Look.")
    attach(page, "broken.png", "image/png", picture()[:40])
    expect(button(page, "Remove broken.png")).to_be_visible()
    box.press("Enter")
    expect(unread(page)).to_contain_text(["Refused."])
    page.reload()
    button(page, "Edit").click()
    expect(box).to_have_value("Look.")
    expect(button(page, "Remove broken.png")).to_be_visible()
    expect(unread(page)).to_have_count(0)


def test_messages_stand_where_the_model_read_them_with_what_became_of_each(site, page, visit):
    more, never = threading.Event(), threading.Event()
    visit("/chat?agent=desk")
    busy, live = page.get_by_label("While the agent is busy"), page.locator(".live")
    say(page, "First.", ["**Looking**", more, call("look_up", query="it")], ["Found."])
    expect(live.locator("strong")).to_have_text("Looking")
    busy.select_option("steer")
    say(page, "In blue.")
    expect(unread(page)).to_contain_text(["Steering"])
    busy.select_option("queue")
    say(page, "Second.", ["Once upon", never])
    expect(unread(page)).to_contain_text(["Steering", "Second.Queued"])
    say(page, "Never mind.")
    button(unread(page).filter(has_text="Never mind."), "Withdraw").click()
    expect(unread(page)).to_have_count(2)
    assert live.bounding_box()["y"] < unread(page).first.bounding_box()["y"]
    more.set()

    # A message that steers too late gets its own turn, which a second click on Stop must not end.
    expect(live).to_contain_text("Once upon")
    busy.select_option("steer")
    more.clear()
    say(page, "Third.", [more, ModelError("permanent", "The key is wrong.", status=401)])
    expect(unread(page)).to_contain_text(["Steering"])
    button(page, "Stop").dblclick(delay=150)
    expect(rows(page).last).to_contain_text("Third.")
    more.set()
    expect(rows(page).last).to_contain_text("The key is wrong.")
    long = "Word " * 1000 + "and the end."
    PLANS["Third."] = [[Reasoning("Let me think."), long]]
    button(page, "Retry").click()

    story = ["First.", "Never mind.Withdrawn", "Looking", "look_up", "In blue.Steered", "Found.", "Second.", "Stopped."]
    story += ["Third.", "The turn failed", "taken up again", "Reasoning", long]
    for is_reloaded in (False, True):
        if is_reloaded:
            page.reload()
        expect(rows(page)).to_contain_text(story)
        expect(rows(page)).to_have_count(len(story))
        expect(button(page, "Retry")).to_have_count(0)
        assert rows(page).nth(8).inner_text().split() == ["Message:", "Third."]
    page.get_by_text("Reasoning").click()
    expect(rows(page).nth(11)).to_contain_text("Let me think.")


def test_a_message_that_waits_through_pages_of_events_is_shown_once(site, page, visit):
    more, last = threading.Event(), threading.Event()
    calls = [call("look_up", query=str(number)) for number in range(65)]
    PLANS["Read all."], PLANS["Then this."] = [[more, *calls], calls[::-1], [last, "All read."]], [["This too."]]
    chat = site.client.conversation("long-chat", "reader")
    wait(chat.send("Read all."))
    wait(chat.send("Then this."))
    more.set()

    async def third_call():
        async for event in site.client.get("long-chat").events():
            if event.type == "model_started" and event.step == 3:
                return

    wait(third_call())
    visit("/chat/long-chat")
    expect(unread(page)).to_contain_text(["Then this.Queued"])
    expect(page.get_by_role("heading", level=1)).to_have_text("Read all.")
    last.set()
    expect(rows(page).last).to_contain_text("This too.")
    button(page, "Show earlier").click()
    said = ["Message: Read all.", "Agent: All read.", "Message: Then this.", "Agent: This too."]
    expect(page.locator(".bubble")).to_have_text(said)


def test_with_no_worker_an_accepted_message_outlives_a_reload_and_is_answered_once(site, page, visit):
    client = Client(site.client.temporal, task_queue="chat-unserved")
    PLANS["Anyone?"] = [["Here."]]
    wait(client.conversation("unserved", "reader").send("Anyone?"))
    visit("/chat/unserved")
    expect(unread(page)).to_contain_text(["Anyone?"])
    say(page, "Hello?", ["Still here."])
    expect(unread(page)).to_contain_text(["Accepted", "Accepted"])
    page.reload()
    expect(unread(page)).to_contain_text(["Anyone?", "Hello?"])
    expect(page.get_by_text("No worker is running")).to_be_visible()
    wait((worker := Worker(client, AGENTS, drain_timeout=0.1)).__aenter__())
    try:
        said = ["Message: Anyone?", "Agent: Here.", "Message: Hello?", "Agent: Still here."]
        expect(page.locator(".bubble")).to_have_text(said)
    finally:
        wait(worker.__aexit__(None, None, None))


def test_a_customer_gets_suggestions_sources_titles_and_plain_words(site, page, visit, monkeypatch):
    never = threading.Event()
    offered = new_chats({"desk": ["When are you open?"]}, {"customer": "c7"})
    monkeypatch.setattr(site.api.state.service, "new_chats", offered)
    source = Citation(url="https://shop.example/hours", title="Our hours", start=2, end=12)
    PLANS["When are you open?"] = [[Reasoning("INSIDE"), "😀 Until six. Come by!", source]]

    visit("/chat")  # The staff's new chat has the server's context.
    with page.expect_request("**/messages") as sent:
        button(page, "When are you open?").click()
    assert sent.value.post_data_json["context"] == {"customer": "c7"}
    expect(page.get_by_role("link", name="Steps")).to_be_visible()

    wait(site.client.conversation("cys-earlier", "desk", labels={"customer": "cy"}).send("When are you open?"))
    until(page, lambda: "desk" in page.request.get(f"{site.url}v1/agents", headers=AS_CUSTOMER).json()["agents"])
    visit("/", token="customer-token")
    expect(page.get_by_role("navigation", name="Screens").get_by_role("link")).to_have_text(["Chat"])
    button(page, "When are you open?").dblclick()
    expect(rows(page).last.locator("p")).to_have_text("😀 Until six.1 Come by!")
    expect(page.get_by_label("Sources").get_by_role("link", name="Our hours")).to_be_visible()
    say(page, "Tell me more.", ["Once upon", never])
    expect(page.locator(".live")).to_contain_text("Once upon")
    furniture = page.locator("#screen :is(button, select, .badge, .button):visible")
    expect(furniture).to_have_text(["New chat", "Stop", "Attach", "Send"])
    attach(page, "late.png", "image/png", picture())
    say(page, "And this.")
    expect(unread(page)).to_have_text(["Message: And this.late.pngQueuedWithdraw"])
    button(page, "Withdraw").click()
    expect(unread(page)).to_have_count(0)
    button(page, "Stop").click()
    expect(rows(page).last).to_have_text("Once upon Stopped.")
    page.reload()
    expect(rows(page).last).to_have_text("Once upon Stopped.")

    say(page, "Break.", [ModelError("permanent", "INSIDE", status=401)])
    expect(rows(page).last).to_contain_text("Sorry, something went wrong on our side.")
    PLANS["Break."] = [["Mended."]]
    button(page, "Try again").click()
    expect(rows(page).last).to_contain_text("Mended.")
    expect(button(page, "Try again")).to_have_count(0)
    attach(page, "scan.png", "image/png", picture())
    expect(button(page, "Remove scan.png")).to_be_visible()
    say(page, "Blocked.", [ModelError("permanent", "INSIDE", status=400)])
    expect(rows(page)).to_contain_text(["Set aside", "Please put it another way."])
    button(page, "Edit the message").click()
    expect(page.get_by_label("Message", exact=True)).to_have_value("Blocked.")
    expect(button(page, "Remove scan.png")).to_be_visible()
    check_page(page)

    titles = page.get_by_label("Recent chats").locator("li b")
    expect(titles.filter(has_text="When are you open?")).to_have_count(2)
    for inside in ("INSIDE", "Reasoning", "desk", "permanent", "undefined"):
        expect(page.locator("#screen")).not_to_contain_text(inside)
    page.refusals.append("404")
    wait(site.client.delete(id_of(page), force=True))
    page.reload()
    expect(page.get_by_text("This chat doesn't exist, or has been deleted.")).to_be_visible()
    page.get_by_label("Message", exact=True).press("Enter")
    expect(page.get_by_text("This chat takes no more messages.")).to_be_visible()
    page.get_by_role("link", name="Begin a new chat").click()
    expect(page.get_by_text("How can we help?")).to_be_visible()
    expect(page.get_by_label("Message", exact=True)).to_have_value("Blocked.")
    expect(button(page, "Remove scan.png")).to_be_visible()


def test_a_message_waits_for_the_end_of_a_reply_that_its_provider_paused(site, page, visit):
    first, second = threading.Event(), threading.Event()
    plan = [["Searching.", first, PAUSE], ["Found it.", second, call("look_up", query="it")], ["Blue, then."]]
    PLANS["Find it."] = plan
    chat = site.client.conversation("paused-reply", "desk", labels={"customer": "cy"})
    wait(chat.send("Find it."))
    visit("/chat/paused-reply", token="customer-token")
    expect(page.locator(".live")).to_contain_text("Searching.")
    wait(chat.send("In blue.", when_busy="steer"))
    expect(unread(page)).to_contain_text(["Will be read"])
    first.set()
    expect(page.locator(".live")).to_contain_text("Found it.")
    expect(unread(page)).to_contain_text(["In blue."])
    second.set()
    said = ["Find it.", "Searching.", "Found it.", "In blue.", "Blue, then."]
    expect(page.locator(".bubble")).to_contain_text(said)
    visit("/chat/paused-reply")
    expect(page.locator(".bubble")).to_contain_text(said)
