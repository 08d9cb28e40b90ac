#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardkeep::s3 {

/// An element of a reply, as a view of that. What is malformed or absent reads as empty.
class Xml {
 public:
  /// The root of `document`.
  explicit Xml(std::string_view document);

  const std::string& name() const { return name_; }

  std::vector<Xml> children(std::string_view name) const;

  /// Of the first child with that name, unescaped.
  std::string text(std::string_view name) const;

 private:
  Xml(std::string name, std::string_view body) : name_(std::move(name)), body_(body) {}

  std::string name_;
  std::string_view body_;
};

}  // namespace shardkeep::s3
