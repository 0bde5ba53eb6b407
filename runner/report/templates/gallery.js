const gallery = document.getElementById("cards");
if (gallery) {
  const cards = [...gallery.children];
  const orders = JSON.parse(gallery.dataset.orders);
  const score = document.getElementById("score");
  const show = () => {
    const order = orders[score.selectedIndex][document.querySelector("[name=view]:checked").value];
    gallery.replaceChildren(...order.map((position) => cards[position]));
    document.getElementById("shown").textContent = order.length;
    for (const line of gallery.querySelectorAll("[data-score]")) {
      line.classList.toggle("quiet", line.dataset.score !== score.value);
    }
  };
  document.querySelector(".controls").addEventListener("change", show);
  show();
}
