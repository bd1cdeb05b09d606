"""Requests that a small instruction model carries out, by kind.

They are for measuring alone: nothing is trained or tuned on them.
"""

_NOTICE = (
    "The library on Mill Street will be closed on Monday while the heating is repaired. Books that "
    "are due on Monday may be returned on the next day without a fine. The reading room will open "
    "at nine as usual for the rest of the week, but the computers upstairs will stay switched off "
    "until the work has been inspected. The story hour for children moves to the town hall, where "
    "there is room for forty people. If you have reserved a book, we will keep it at the front "
    "desk for ten more days. We are sorry for the trouble, and we thank all our readers for their "
    "patience. Please ask a member of staff if you need any help."
)
_LETTER = (
    "Dear Maria, thank you for you're letter, which arived on Friday. We have finally moved into "
    "the new house, and most of the boxes are unpacked. The kitchen is smaller then the old one, "
    "but the garden is much bigger and it has two apple trees. The children like there new school, "
    "although the bus ride takes half an hour. I start my new job at the hospital next week, and I "
    "am a little nervous about it. We would love to see you in the summer, when the guest room "
    "will be ready. Please let me know which weeks would suit you best, and I will meet you at the "
    "station. With love from all of us, Helen."
)
_REPORT = (
    "Tom opened the bakery at five in the morning. He lit the ovens, weighed the flour and set the "
    "first dough to rise beside the window. By seven there was a line of customers at the door, "
    "and Tom had sold every loaf of rye bread before nine. In the afternoon a delivery of butter "
    "came late, so the cakes for the wedding had to wait. Tom called the family to explain, and "
    "they agreed to collect them in the evening. When the shop was finally quiet, he swept the "
    "floor, counted the money in the till and wrote the order for the next day. Then Tom locked "
    "the door and walked home along the river."
)
_RECIPE = (
    "1. Heat the oven to 200 degrees and line a large tray with baking paper.\n"
    "2. Peel four carrots and two onions, and cut them into thick pieces.\n"
    "3. Toss the vegetables with olive oil, salt and a spoon of dried thyme.\n"
    "4. Roast them for thirty minutes, turning them once, until the edges are brown.\n"
    "5. Bring a litre of stock to the boil in a deep pan and add the vegetables.\n"
    "6. Simmer for ten minutes, then blend until the soup is smooth.\n"
    "7. Stir in a little cream, and taste it for salt and pepper.\n"
    "8. Serve it hot, with toasted bread and some chopped parsley."
)
_ORDERS = """def total_price(items, tax_rate):
    subtotal = 0
    for item in items:
        if item["quantity"] < 0:
            raise ValueError("the quantity must not be negative")
        subtotal += item["price"] * item["quantity"]
    if subtotal > 100:
        discount = subtotal * 0.1
    else:
        discount = 0
    shipping = 0 if subtotal > 50 else 5
    tax = (subtotal - discount) * tax_rate
    return round(subtotal - discount + shipping + tax, 2)"""
_STACK = """class Stack:
    def __init__(self, limit):
        self.limit = limit
        self.values = []

    def push(self, value):
        if len(self.values) >= self.limit:
            raise OverflowError("the stack is full")
        self.values.append(value)

    def pop(self):
        if not self.values:
            raise IndexError("the stack is empty")
        return self.values.pop()

    def peek(self):
        return self.values[-1] if self.values else None

    def clear(self):
        self.values = []"""
_WORDS = """function countWords(text) {
  var counts = {};
  var words = text.toLowerCase().split(" ");
  for (var i = 0; i < words.length; i++) {
    var word = words[i].trim();
    if (word.length === 0) {
      continue;
    }
    if (counts[word] === undefined) {
      counts[word] = 0;
    }
    counts[word] += 1;
  }
  console.log("Found " + Object.keys(counts).length + " different words");
  return counts;
}"""

PROMPTS = {
    "editing": [
        f"Correct the spelling mistakes in this letter, and write it out in full.\n\n{_LETTER}",
        f"Replace every 'Monday' with 'Thursday' in this text. Change nothing else.\n\n{_NOTICE}",
        f"Replace every 'Tom' with 'David' in this text. Change nothing else.\n\n{_REPORT}",
    ],
    "quoting": [
        f"{_NOTICE}\n\nRepeat the notice above, word for word.",
        f"{_RECIPE}\n\nQuote all eight steps of this recipe exactly as they are written.",
        f"{_REPORT}\n\nRepeat the story above, word for word.",
    ],
    "code rewriting": [
        f"```python\n{_ORDERS}\n```\n\nRename this function to order_total.",
        f"Add type hints to the methods of this class.\n\n```python\n{_STACK}\n```",
        f"```javascript\n{_WORDS}\n```\n\nRename this function to tallyWords.",
    ],
    "open chat": [
        "I have a free weekend and no money to spend. What could I do?",
        "Explain in detail why the seasons change during the year.",
        "Tell me a story about a lighthouse keeper who finds something on the beach.",
        "What should I think about before adopting a dog from a shelter?",
        "How does a refrigerator keep food cold?",
        "Write a short poem about the first snow of the winter.",
        "My sourdough bread comes out dense and flat. What am I doing wrong?",
        "What caused the fall of the Western Roman Empire?",
        "Plan a three-day visit to Lisbon for someone who likes walking and food.",
        "Is it better to rent a home or to buy one?",
        "Draft an email that asks my manager for a week of unpaid leave.",
        "Why do cats purr?",
        "I keep putting off my thesis. Any advice?",
        "What is the difference between a virus and a bacterium?",
        "Invent a board game for four players, and give me its rules.",
        "How would you teach fractions to a child of eight?",
        "Summarize the plot of Hamlet for someone who has never read it.",
        "What are the arguments for and against nuclear power?",
        "Write a Python function that finds the longest word in a file, and explain it.",
        "Our team keeps missing its deadlines. How do I raise this without blaming anyone?",
        "Where does the salt in the sea come from?",
        "Imagine that you are a medieval blacksmith. Describe your working day.",
        "What does inflation do to savings, and how can people protect themselves?",
        "Recommend some exercises for a sore lower back.",
        "How did jazz begin, and who shaped it?",
        "Can a machine ever be said to understand something?",
        "I have eggs, rice and half a cabbage. What can I cook tonight?",
        "Explain how public-key cryptography works, without any mathematics.",
        "Give a toast for my sister's wedding.",
        "Which plants grow well on a shady balcony?",
        "What would happen to the Earth if the Moon disappeared?",
        "Tips for learning Japanese as an adult?",
    ],
}
