// The 3-D view: an orthographic projection of the sample, on a 2-D canvas.
"use strict";
(() => {
  const data = JSON.parse(document.getElementById("cloud-data").textContent);
  const canvas = document.getElementById("cloud");
  const pen = canvas.getContext("2d");
  const count = data.codes.length;
  const home = { yaw: -0.55, pitch: 0.4, zoom: 1 };
  const view = { ...home };
  const picked = new Set();
  const pointers = new Map();
  let waiting = false;

  // From the box, whose sides run from -1 to 1, to the screen and a depth. PC3 points up.
  function projector(width, height) {
    const scale = (view.zoom * Math.min(width, height)) / 3.4;
    const [cy, sy] = [Math.cos(view.yaw), Math.sin(view.yaw)];
    const [cp, sp] = [Math.cos(view.pitch), Math.sin(view.pitch)];
    return (x, y, z) => {
      const away = x * sy + y * cy;
      return [
        width / 2 + scale * (x * cy - y * sy),
        height / 2 - scale * (z * cp + away * sp),
        away * cp - z * sp,
      ];
    };
  }

  function edgesAlong(axis, project) {
    return [[-1, -1], [-1, 1], [1, -1], [1, 1]].map((others) => {
      const at = (place) => project(...others.slice(0, axis), place, ...others.slice(axis));
      return { from: at(-1), middle: at(0), to: at(1) };
    });
  }

  function drawBox(project) {
    pen.strokeStyle = "#d5d9de";
    pen.beginPath();
    for (const { from, to } of [0, 1, 2].flatMap((axis) => edgesAlong(axis, project))) {
      pen.moveTo(from[0], from[1]);
      pen.lineTo(to[0], to[1]);
    }
    pen.stroke();
  }

  // Each name goes by an outer edge: the lowest for PC1 and PC2, the leftmost for PC3.
  function drawNames(project, width) {
    pen.font = "13px system-ui, sans-serif";
    pen.fillStyle = "#3e4c59";
    data.axes.forEach((name, axis) => {
      const outward = ({ middle }) => (axis === 2 ? -middle[0] : middle[1]);
      const [x, y] = edgesAlong(axis, project).sort((a, b) => outward(b) - outward(a))[0].middle;
      const length = pen.measureText(name).width;
      const start = x < width / 2 ? x - length - 8 : x + 8;
      pen.fillText(name, Math.max(4, Math.min(width - length - 4, start)), y + (axis === 2 ? 0 : 16));
    });
  }

  function drawPoints(project) {
    const { points, reach, codes, palette } = data;
    const placed = codes.map((code, i) => {
      const [x, y, depth] = project(points[3 * i] / reach, points[3 * i + 1] / reach, points[3 * i + 2] / reach);
      return { x, y, depth, code };
    });
    placed.sort((a, b) => b.depth - a.depth);
    const radius = Math.max(1.1, Math.min(4.5, 80 / Math.sqrt(count)));
    for (const { x, y, depth, code } of placed) {
      const size = radius * (1 - 0.15 * depth);
      pen.globalAlpha = picked.size && !picked.has(code) ? 0.05 : 0.8;
      pen.fillStyle = palette[code];
      if (radius < 1.5) { // Squares are much quicker, and this small they look the same.
        pen.fillRect(x - size, y - size, 2 * size, 2 * size);
      } else {
        pen.beginPath();
        pen.arc(x, y, size, 0, 2 * Math.PI);
        pen.fill();
      }
    }
    pen.globalAlpha = 1;
  }

  function draw() {
    waiting = false;
    const { clientWidth: width, clientHeight: height } = canvas;
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    const project = projector(width, height);
    drawBox(project);
    drawPoints(project);
    drawNames(project, width);
  }

  function redraw() {
    if (!waiting) requestAnimationFrame(draw);
    waiting = true;
  }

  function turn(right, down) {
    view.yaw += right;
    view.pitch = Math.max(-Math.PI / 2, Math.min(Math.PI / 2, view.pitch + down));
    redraw();
  }

  function zoom(factor) {
    view.zoom = Math.max(0.5, Math.min(20, view.zoom * factor));
    redraw();
  }

  function reset() {
    Object.assign(view, home);
    redraw();
  }

  function pinchWidth() {
    const [a, b] = pointers.values();
    return Math.max(1, Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY));
  }

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    pointers.set(event.pointerId, event);
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    const last = pointers.get(event.pointerId);
    if (!last) return;
    const before = pointers.size > 1 && pinchWidth();
    pointers.set(event.pointerId, event);
    if (before) zoom(pinchWidth() / before);
    else turn((event.clientX - last.clientX) / 150, (event.clientY - last.clientY) / 150);
  });
  for (const ending of ["pointerup", "pointercancel"]) {
    canvas.addEventListener(ending, (event) => pointers.delete(event.pointerId));
  }
  // A pinch on a trackpad arrives as Ctrl and the wheel. The wheel alone scrolls the page.
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    zoom(Math.exp(-Math.max(-20, Math.min(20, event.deltaY)) / 100));
  }, { passive: false });
  canvas.addEventListener("dblclick", reset);

  const keys = {
    ArrowLeft: () => turn(-0.1, 0),
    ArrowRight: () => turn(0.1, 0),
    ArrowUp: () => turn(0, -0.1),
    ArrowDown: () => turn(0, 0.1),
    "+": () => zoom(1.2),
    "=": () => zoom(1.2),
    "-": () => zoom(1 / 1.2),
    0: reset,
  };
  canvas.addEventListener("keydown", (event) => {
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  });

  document.querySelectorAll("#key button").forEach((button, code) => {
    button.addEventListener("click", () => {
      if (!picked.delete(code)) picked.add(code);
      button.setAttribute("aria-pressed", picked.has(code));
      redraw();
    });
  });

  new ResizeObserver(redraw).observe(canvas);
  draw();
})();
