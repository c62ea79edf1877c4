import threading

from playwright.sync_api import expect

from endstop.models import ModelError
from endstop.testing import call
from tests.console.agents import PLANS, picture
from tests.console.looking import HOSTILE, button, check_page


def say(page, text, *plan):
    PLANS[text] = plan
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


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
    story = [HOSTILE, "I see the crack.", "Which order?", "Answered by acme-lead: Number 9", "Approved by acme-lead"]
    story += ["Refunded.", "Once upon", "The turn failed", "desk hands over to billing", "Billing here."]
    expect(messages.locator(".rows > li")).to_contain_text(story)
    expect(page.get_by_role("heading", level=1)).to_have_text("billing")
    say(page, "Thanks.", ["You're welcome."])
    expect(messages).to_contain_text("You're welcome.")
    expect(page.get_by_label("Recent chats").locator("[aria-current]")).to_contain_text("desk")
    check_page(page)
    button(page, "Close…").click()
    button(page, "Close it").click()
    expect(page.get_by_label("Message", exact=True)).to_be_hidden()


def test_a_message_whose_answer_is_lost_is_kept_and_arrives_once(site, page, visit):
    page.refusals += ["ERR_", "404"]
    visit("/chat?agent=judge")
    page.route("**/messages", lambda route: route.abort(), times=1)
    say(page, "Is it so?", [call("submit_output", reply="It is so.")])
    expect(page.get_by_text("The server can't be reached.")).to_be_visible()

    page.reload()
    expect(page.get_by_role("heading", name="New chat")).to_be_visible()
    page.route("**/messages", lambda route: (route.fetch(), route.abort()), times=1)
    button(page, "Send again").click()
    expect(page.get_by_text("The server can't be reached.")).to_be_visible()
    button(page, "Send again").click()
    messages = page.get_by_role("region", name="Messages")
    expect(messages).to_contain_text("replyIt is so.")
    expect(messages.get_by_text("Is it so?")).to_have_count(1)
    assert len(site.events(page.url.rpartition("/")[2], "message_received")) == 1
