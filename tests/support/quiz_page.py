"""Driving the observer quiz in Chromium, on a mock clock."""

UNLOCK_MS = 600  # longer than the page's lock after each answer


def open_paused_page(browser, **options):
    """Return a blank page whose clock advances only through `clock.run_for`."""
    page = browser.new_page(**options)
    # Before the quiz loads: a timer set by the real clock could not be cleared, and would unlock the buttons.
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    return page


def start_quiz(page, observer):
    page.locator("#observer").fill(observer)
    page.locator("#role").select_option("no histology experience")
    page.get_by_role("button", name="Start", exact=True).click()
