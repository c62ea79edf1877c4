"""The console for each kind of principal. The `page` fixture fails a test in which the server refuses any request."""

import threading

from playwright.sync_api import expect

from endstop.models import ModelError
from endstop.testing import call
from tests.console.looking import button, check_page
from tests.console.test_chat import say


def shown_buttons(page):
    return set(page.locator("#screen button:visible").all_inner_texts())


def test_a_customer_chats_on_the_outside_and_an_approver_sees_what_it_decides(site, page, visit):
    more, never = threading.Event(), threading.Event()
    visit("/chat?agent=desk", token="customer-token")
    messages = page.get_by_role("region", name="Messages")
    asking = ["I see ", more, "it.", call("look_up", query="INSIDE"), call("ask_user", question="Which **order**?")]
    say(page, "It broke.", asking, [call("refund", order=9, cents=8000, note="For the approver")], ["Refunded."])
    expect(messages.locator(".live")).to_contain_text("I see")
    more.set()
    expect(messages.locator(".item strong")).to_have_text("order")
    assert shown_buttons(page) == {"Answer", "Skip…", "Attach", "Stop", "Send"}
    messages.get_by_label("Your answer").fill("Number 9")
    button(messages, "Answer").click()
    expect(messages).to_contain_text("This is waiting for someone to approve it.")
    assert shown_buttons(page) == {"Attach", "Stop", "Send"}
    check_page(page)
    id = page.url.rpartition("/")[2]
    for route, text in ((f"/runs/{id}", "An action needs approval"), ("/inbox", "An action"), ("/runs", "desk")):
        page.evaluate("route => (location.hash = route)", route)
        expect(page.locator("#screen :is(.timeline, .item, table)").first).to_contain_text(text)
        assert shown_buttons(page) <= {"Cancel…", "Apply"}
        for inside in ("INSIDE", "For the approver", "Cost", "undefined"):
            expect(page.locator("#screen")).not_to_contain_text(inside)

    visit(f"/runs/{id}", token="approver-token")
    expect(page.locator(".item")).to_contain_text("For the approver")
    expect(page.locator(".item")).to_contain_text("More than $50.")
    assert shown_buttons(page) == {"Approve", "Edit…", "Deny…"}
    expect(page.locator("#screen")).not_to_contain_text("INSIDE")
    button(page, "Approve").click()
    expect(page.get_by_role("region", name="Steps")).to_contain_text("Approved by dana")

    visit(f"/chat/{id}", token="customer-token")
    expect(messages).to_contain_text("Refunded.")
    say(page, "Tell me more.", ["Once upon", never])
    expect(messages).to_contain_text("Once upon")
    button(page, "Stop").click()
    expect(messages).to_contain_text("Stopped.")
    say(page, "Break it.", [ModelError("permanent", "INSIDE", status=401)])
    story = ["It broke.", "I see it.", "Which order?", "Number 9", "Approved", "Refunded.", "went wrong on our side"]
    expect(messages.locator(".rows > li")).to_contain_text(story)
    for inside in ("INSIDE", "dana", "undefined"):
        expect(messages).not_to_contain_text(inside)

    site.start("ended-for-cy", ["Done."], labels={"customer": "cy"})
    visit("/runs/ended-for-cy", token="customer-token")
    expect(page.get_by_role("region", name="Result")).to_contain_text("Done.")
    assert shown_buttons(page) == set()


def test_a_token_that_cannot_read_is_told_so(page, visit):
    visit("/inbox", token="webhook-token")
    expect(page.get_by_text("This token can't read runs")).to_be_visible()
