#include "storage/s3/xml.h"

#include <aws/common/xml_parser.h>

#include <functional>

#include "storage/s3/crt.h"

namespace shardkeep::s3 {
namespace {

using OnNode = std::function<int(aws_xml_node*)>;

int call_on_node(aws_xml_node* node, void* work) { return (*static_cast<OnNode*>(work))(node); }

void parse_xml(std::string_view document, OnNode on_root) {
  const aws_xml_parser_options options = {
      .doc = cursor_of(document), .on_root_encountered = call_on_node, .user_data = &on_root};
  if (!document.empty()) aws_xml_parse(allocator(), &options);
}

}  // namespace

Xml::Xml(std::string_view document) {
  parse_xml(document, [&](aws_xml_node* root) {
    aws_byte_cursor body = {};
    if (aws_xml_node_as_body(root, &body) != AWS_OP_SUCCESS) return AWS_OP_ERR;
    name_ = view_of(aws_xml_node_get_name(root));
    body_ = view_of(body);
    return AWS_OP_SUCCESS;
  });
}

// The parser takes only whole documents, so the body is given a root again.
std::vector<Xml> Xml::children(std::string_view name) const {
  constexpr std::string_view kStart = "<root>";
  const std::string document = fmt::format("{}{}</root>", kStart, body_);
  std::vector<Xml> found;
  OnNode on_child = [&](aws_xml_node* child) {
    if (view_of(aws_xml_node_get_name(child)) != name) return AWS_OP_SUCCESS;
    aws_byte_cursor body = {};
    if (aws_xml_node_as_body(child, &body) != AWS_OP_SUCCESS) return AWS_OP_ERR;
    const std::size_t start =
        body.len == 0 ? 0 : view_of(body).data() - document.data() - kStart.size();
    found.push_back({std::string(name), body_.substr(start, body.len)});
    return AWS_OP_SUCCESS;
  };
  parse_xml(document, [&](aws_xml_node* root) {
    return aws_xml_node_traverse(root, call_on_node, &on_child);
  });
  return found;
}

std::string Xml::text(std::string_view name) const {
  const std::vector<Xml> found = children(name);
  if (found.empty() || found[0].body_.empty()) return "";
  return appended_by(
      [&](aws_byte_buf* text) {
        return aws_byte_buf_append_unescaped_xml(allocator(), cursor_of(found[0].body_), text);
      },
      "read a reply of the S3 server");
}

}  // namespace shardkeep::s3
