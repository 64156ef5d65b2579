#include "convert.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <unordered_map>

#include "../adapter.h"
#include "../head.h"
#include "../require.h"

namespace nb = nanobind;

namespace logprobe {
namespace {

// An attribute that converts itself to the type of the field that it initialises.
struct Field {
  nb::object value;

  template <class T>
  operator T() const {
    return nb::cast<T>(value);
  }
};

// For a string literal. A step reads thousands of attributes, and would make a str for each.
nb::handle interned(const char* name) {
  static std::unordered_map<const char*, nb::handle> made;
  nb::handle& found = made[name];
  if (!found && !(found = PyUnicode_InternFromString(name))) throw nb::python_error();
  return found;
}

// Never a converted copy, which would not outlive the call. A cast to nb::ndarray is far slower,
// and a step would make six for each sequence.
template <class T>
std::span<T> to_span_of(nb::handle array) {
  Py_buffer view;
  const int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (std::is_const_v<T> ? 0 : PyBUF_WRITABLE);
  if (PyObject_GetBuffer(array.ptr(), &view, flags)) throw nb::python_error();
  // As the `struct` module names them.
  const char* integers = sizeof(T) == 1 ? "Bb" : sizeof(T) == 2 ? "Hh" : "Ii";
  const char code = std::is_floating_point_v<T> ? 'f' : integers[std::is_signed_v<T>];
  const bool matches = view.format[0] == code && !view.format[1];
  const std::span values(static_cast<T*>(view.buf), view.len / sizeof(T));
  PyBuffer_Release(&view);
  require(matches, "an array has the wrong type");
  return values;
}

struct Fields {
  nb::handle object;

  nb::object get(const char* name) const { return nb::getattr(object, interned(name)); }
  Field operator[](const char* name) const { return {get(name)}; }

  int optional(const char* name) const {
    const nb::object value = get(name);
    return value.is_none() ? -1 : nb::cast<int>(value);
  }

  bool has(const char* name) const { return !get(name).is_none(); }

  std::string kind() const { return Fields{object.type()}["__name__"]; }

  // The enumerator at the place that the attribute's text has among `names`.
  template <class Enum>
  Enum choice(const char* name, std::initializer_list<std::string_view> names) const {
    const nb::object value = get(name);
    const auto found = std::find(names.begin(), names.end(), nb::cast<std::string_view>(value));
    require(found != names.end(), "a setting has an unknown value");
    return Enum(found - names.begin());
  }

  template <class T>
  std::span<T> array(const char* name) const {
    const nb::object value = get(name);
    return value.is_none() ? std::span<T>() : to_span_of<T>(value);
  }

  template <class Convert>
  auto list(const char* name, Convert convert) const {
    std::vector<decltype(convert(*this))> items;
    for (nb::handle item : get(name)) items.push_back(convert(Fields{item}));
    return items;
  }
};

Activation to_activation(Fields op) {
  return op.choice<Activation>("activation", {"none", "silu", "gelu", "gelu_tanh", "relu", "tanh",
                                              "sigmoid", "clamped_silu"});
}

Operation to_operation(Fields op) {
  const std::string kind = op.kind();
  if (kind == "Lookup") {
    return Lookup{
        op["out"],    op["table"], op.choice<Index>("index", {"token", "position", "segment"}),
        op["offset"], op["scale"], op.has("onto")};
  }
  if (kind == "Norm") {
    return Norm{op["source"],  op["out"],      op.optional("weight"), op.optional("bias"),
                op["epsilon"], op["centered"], op["start"],           op["groups"]};
  }
  if (kind == "Linear") {
    return Linear{op["source"],        op["out"],         op["matrix"],
                  op.optional("bias"), to_activation(op), op.has("onto")};
  }
  if (kind == "Add") return Add{op["source"], op["out"]};
  if (kind == "Multiply") return Multiply{op["source"], op["out"], op["start"]};
  if (kind == "Scale") return Scale{op["out"], op["factor"], op.optional("weight")};
  if (kind == "Angles") return Angles{op["out"], op["frequencies"], op["scale"]};
  if (kind == "Attend") {
    return Attend{op["source"],         op["out"],    op.optional("angles"), op["memory"],
                  op["heads"],          op["window"], op["scale"],           op["soft_cap"],
                  op.optional("sinks"), op["stores"], op["growth"],          op["growth_period"]};
  }
  if (kind == "Convolve") {
    return Convolve{op["source"], op["out"],           op["memory"],
                    op["weight"], op.optional("bias"), to_activation(op)};
  }
  if (kind == "DeltaRule") {
    return DeltaRule{op["source"],    op["out"],       op["rates"],     op["memory"],
                     op["key_heads"], op["log_decay"], op["decay_bias"]};
  }
  require(kind == "Experts", "an operation is of an unknown kind");
  return Experts{op["source"],
                 op["out"],
                 op["router"],
                 op["up"],
                 op["down"],
                 to_activation(op),
                 op["chosen"],
                 op["renormalize"],
                 op.optional("up_bias"),
                 op.optional("down_bias"),
                 op.optional("scales"),
                 op["limit"]};
}

Memory to_memory(Fields entry) {
  if (entry.kind() == "KeyValues") return KeyValues{entry["heads"], entry["size"]};
  return RecurrentState{entry["count"], entry["rows"], entry["columns"]};
}

LogprobSpec to_spec(Fields spec) {
  return {spec["top"],
          spec["token_ids"],
          spec.choice<Stage>("stage", {"raw", "tempered", "processed"}),
          spec["logits"],
          spec["ranks"],
          spec["entropy"],
          spec["temperature"],
          spec["pooled"],
          spec["ids_per_row"]};
}

template <class T>
T* to_rows(Fields owner, const char* name, size_t first, size_t rows, size_t width) {
  const std::span<T> array = owner.array<T>(name);
  require(array.size() >= (first + rows) * width, "the scores have too little room");
  return array.data() + first * width;
}

Scores to_scores(Fields owner, const LogprobSpec& spec, size_t first, size_t rows) {
  const nb::object object = owner.get("scores");
  const auto rows_of = [&]<class T>(T, const char* name, size_t width) {
    return to_rows<T>({object}, name, first, rows, width);
  };
  require(spec.top >= 0 && spec.ids_per_row >= 0, "a logprob spec has impossible settings");
  return {rows_of(0.f, "values", 1),
          rows_of(0, "ranks", 1),
          rows_of(0, "top_ids", spec.top),
          rows_of(0.f, "top_values", spec.top),
          rows_of(0.f, "chosen", spec.chosen_count()),
          rows_of(0.f, "entropy", 1)};
}

Span to_span(Fields span) {
  const nb::object adapter = span["adapter"].value;
  return {span["tokens"],
          span["position"],
          span["blocks"],
          span.array<const float>("embeddings"),
          span["second_segment"],
          adapter.is_none() ? nullptr : nb::cast<const Adapter*>(adapter),
          span.optional("snapshot"),
          span["saves"],
          span["replayed"]};
}

ScoreRows to_score_rows(Fields fields) {
  ScoreRows scored{fields["slots"], fields["targets"], to_spec({fields["spec"].value}), {}};
  const size_t first = unsigned(fields["row"]), rows = scored.slots.size();
  scored.scores = to_scores(fields, scored.spec, first, rows);
  if (const size_t width = scored.spec.ids_per_row) {
    const int* ids = to_rows<const int>(fields, "ids", first, rows, width);
    scored.ids.assign(ids, ids + rows * width);
  }
  if (const nb::object object = fields.get("reference"); !object.is_none()) {
    const Fields reference{object};
    const Head* head = nb::cast<const Head*>(reference.get("head"));
    require(head, "the reference has no vocabulary head");
    scored.reference = {head,
                        to_rows<const float>(reference, "hidden", first, rows, head->hidden_size()),
                        to_scores(reference, scored.spec, first, rows),
                        to_rows<float>(reference, "kl", first, rows, 1)};
  }
  return scored;
}

SamplerSettings to_sampling(Fields sampling) {
  return {sampling["temperature"],
          sampling["top_p"],
          sampling["min_p"],
          sampling["top_k"],
          sampling["repetition_penalty"],
          sampling["presence_penalty"],
          sampling["frequency_penalty"],
          sampling["logit_bias"]};
}

SampleRow to_sample_row(Fields fields) {
  SampleRow sample_row{fields["slot"],
                       fields["position"],
                       fields["seed"],
                       to_sampling({fields["sampling"].value}),
                       fields["history"],
                       fields["prompt_length"],
                       fields["banned"],
                       fields.array<const uint32_t>("allowed"),
                       {},
                       {},
                       {}};
  sample_row.kept = fields.array<int>("kept");
  sample_row.kept_logprobs = fields.array<float>("kept_logprobs");
  if (const nb::object spec = fields["spec"].value; !spec.is_none()) {
    sample_row.spec = to_spec({spec});
    sample_row.scores = to_scores(fields, *sample_row.spec, unsigned(fields["row"]), 1);
  }
  if (const nb::handle process = fields["process"].value; !process.is_none()) {
    sample_row.process = [process](std::span<float> logits) {
      const nb::gil_scoped_acquire held;
      // The processor gets a copy that Python owns, since it may keep what it is given.
      const nb::object given =
          nb::ndarray<nb::numpy, float>(logits.data(), {logits.size()}).cast(nb::rv_policy::copy);
      const auto result = nb::cast<nb::ndarray<const float, nb::c_contig>>(process(given));
      require(result.size() == logits.size(), "a processor changed the number of logits");
      std::copy_n(result.data(), logits.size(), logits.data());
    };
  }
  return sample_row;
}

StateRows to_state_rows(Fields states) {
  return {states["slots"], states["head"], states.array<float>("out"), states["mean"]};
}

RouteRows to_route_rows(Fields routed) { return {routed["slots"], routed.array<int>("out")}; }

Tap to_tap(Fields tap) {
  const nb::object out = tap.get("out");
  if (int(Fields{out}["itemsize"]) == 2) {
    return {tap["operation"], tap["sums"], {}, to_span_of<uint16_t>(out)};
  }
  return {tap["operation"], tap["sums"], to_span_of<float>(out), {}};
}

Format to_named_format(const Fields& fields, const char* name) {
  const int index = fields.choice<int>(name, {"float32", "bfloat16", "float16", "w8a8"});
  return std::array{Format::float32, Format::bfloat16, Format::float16, Format::w8a8}[index];
}

MatrixShape to_section(nb::handle object, int columns, bool gated) {
  const Fields section{object};
  const nb::object format = object.attr("format");
  if (nb::isinstance<nb::str>(format)) {
    return {section["rows"], columns, gated, to_named_format(section, "format")};
  }
  const Fields given{format};
  const std::vector<int8_t> table = given["table"];
  require(table.empty() || table.size() == 16, "a table must have 16 values");
  Encoding encoding{
      given["bits"],          given["group"],          to_named_format(given, "scale_format"),
      given.optional("zero"), given["factor_columns"], given["has_minimum"],
      !table.empty()};
  std::ranges::copy(table, encoding.table);
  const std::span order = given.array<const int>("inputs");
  return {section["rows"], columns, gated, Format::integer, encoding, {order.begin(), order.end()}};
}

}  // namespace

MatrixShape to_matrix_shape(int rows, int columns, bool gated, Format usual, nb::handle sections) {
  MatrixShape shape{rows, columns, gated, usual};
  for (nb::handle section : sections) shape.sections.push_back(to_section(section, columns, gated));
  return shape.sections.size() == 1 && shape.sections[0].rows == rows ? shape.sections[0] : shape;
}

Codes to_codes(nb::handle object) {
  const Fields codes{object};
  return {nb::len(object),
          codes.array<const uint8_t>("codes"),
          codes.array<const float>("scales"),
          codes.array<const float>("minima"),
          codes.array<const uint8_t>("zeros"),
          codes.array<const int8_t>("factors"),
          codes.array<const int8_t>("minimum_factors")};
}

Format to_format(const std::string& dtype) {
  require(dtype == "float32" || dtype == "bfloat16", "the dtype must be float32 or bfloat16");
  return dtype == "float32" ? Format::float32 : Format::bfloat16;
}

CacheLayout to_cache_layout(nb::handle object, Format format) {
  const Fields program{object};
  const std::vector<Memory> memory = program.list("memory", to_memory);
  check_memory(memory);
  return {memory, program["hidden_size"], program["routes_per_token"], format};
}

Program to_program(nb::handle object) {
  const Fields program{object};
  return {program["widths"],
          program.list("body", to_operation),
          program["hidden"],
          program.list("head", to_operation),
          program["output"],
          program.optional("vocabulary"),
          program["logit_cap"],
          program["causal"],
          program.list("memory", to_memory),
          program["logit_divisor"]};
}

Step to_step(nb::handle object) {
  const Fields step{object};
  return {step["copies"],
          step.list("spans", to_span),
          step.list("score_rows", to_score_rows),
          step.list("sample_rows", to_sample_row),
          step.list("state_rows", to_state_rows),
          step.list("route_rows", to_route_rows),
          step.list("taps", to_tap)};
}

}  // namespace logprobe
